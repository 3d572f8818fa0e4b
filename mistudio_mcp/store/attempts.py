"""The tests made on each claim, by its digest in `edge`. They are append-only, and outlive runs and captures."""

import json
from collections.abc import Sequence
from functools import cache

from mistudio_mcp.graph.evidence import Rung
from mistudio_mcp.graph.standing import Attempt, Standing
from mistudio_mcp.graph.subjects import CORPUS, Subject
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import now


def record_attempt(catalog: Catalog, claim: str, attempt: Attempt) -> None:
    if (subject := attempt.subject).behavior_id:
        row = [subject.behavior_id, subject.name, json.dumps(sorted(subject.examples))]
        catalog.db.execute("INSERT OR IGNORE INTO subjects VALUES (?, ?, ?)", row)
    stored = {"edge": claim, "details": json.dumps(attempt.details), "subject": subject.behavior_id}
    catalog.db.execute(
        "INSERT INTO attempts VALUES (NULL, :edge, :rung, :source_id, :draw, :passed, :meets_defaults, "
        ":strict, :details, :created_at, :subject, :undecided)",
        {**vars(attempt), **stored, "created_at": now()},
    )


def latest_attempt(catalog: Catalog, claims: Sequence[str]) -> int | None:
    """A number that changes whenever one of these claims is tested."""
    query = "SELECT MAX(id) FROM attempts WHERE edge IN (SELECT value FROM json_each(?))"
    latest: int | None = catalog.db.execute(query, [json.dumps(claims)]).fetchone()[0]
    return latest


def n_attempts(catalog: Catalog) -> int:
    count: int = catalog.db.execute("SELECT COALESCE(MAX(id), 0) FROM attempts").fetchone()[0]
    return count


def standings(catalog: Catalog, claims: Sequence[str]) -> list[Standing]:
    @cache
    def subject_of(behavior_id: str) -> Subject:
        name, examples = catalog.db.execute(
            "SELECT name, examples FROM subjects WHERE id = ?", [behavior_id]
        ).fetchone()
        return Subject(behavior_id, name, frozenset(json.loads(examples)))

    history: dict[str, list[Attempt]] = {claim: [] for claim in claims}
    rows = catalog.db.execute(
        "SELECT edge, rung, source_id, draw, passed, meets_defaults, strict, details, subject, undecided FROM attempts "
        "WHERE edge IN (SELECT value FROM json_each(?)) ORDER BY id",
        [json.dumps(claims)],
    )
    for claim, rung, source, draw, passed, meets, strict, details, subject, undecided in rows.fetchall():
        history[claim].append(
            Attempt(
                Rung(rung),
                source,
                draw,
                None if passed is None else bool(passed),
                bool(meets),
                bool(strict),
                json.loads(details),
                subject_of(subject) if subject else CORPUS,
                bool(undecided),
            )
        )
    return [Standing(history[claim]) for claim in claims]
