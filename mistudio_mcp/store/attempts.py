"""The tests made on each claim, by its digest in `edge`. They are append-only, and outlive runs and captures."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from mistudio_mcp.graph.evidence import Attempt, Rung, Standing
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import now


def record_attempt(catalog: Catalog, claim: str, attempt: Attempt) -> None:
    catalog.db.execute(
        "INSERT INTO attempts VALUES (NULL, :edge, :rung, :source_id, :draw, :passed, :meets_defaults, "
        ":strict, :details, :created_at)",
        {**asdict(attempt), "edge": claim, "details": json.dumps(attempt.details), "created_at": now()},
    )


def latest_attempt(catalog: Catalog, claims: Sequence[str]) -> int | None:
    """A number that changes whenever one of these claims is tested."""
    query = "SELECT MAX(id) FROM attempts WHERE edge IN (SELECT value FROM json_each(?))"
    latest: int | None = catalog.db.execute(query, [json.dumps(claims)]).fetchone()[0]
    return latest


def standings(catalog: Catalog, claims: Sequence[str]) -> list[Standing]:
    history: dict[str, list[Attempt]] = {claim: [] for claim in claims}
    rows = catalog.db.execute(
        "SELECT edge, rung, source_id, draw, passed, meets_defaults, strict, details FROM attempts "
        "WHERE edge IN (SELECT value FROM json_each(?)) ORDER BY id",
        [json.dumps(claims)],
    )
    for claim, rung, source, draw, passed, meets, strict, details in rows.fetchall():
        history[claim].append(
            Attempt(
                Rung(rung),
                source,
                draw,
                None if passed is None else bool(passed),
                bool(meets),
                bool(strict),
                json.loads(details),
            )
        )
    return [Standing(history[claim]) for claim in claims]
