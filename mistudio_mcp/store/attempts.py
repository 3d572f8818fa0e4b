"""The tests made on each edge and circuit structure. They are append-only, and outlive runs and captures."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from mistudio_mcp.graph.evidence import Attempt, Rung, Standing
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.files import digest
from mistudio_mcp.store.records import now

End = tuple[str, Sequence[int]]
"""An SAE's fingerprint and the features that make up one end of an edge."""


def edge_identity(model_fingerprint: str, up: End, down: End, positions: str = "same") -> str:
    return digest(model_fingerprint, up[0], sorted(up[1]), down[0], sorted(down[1]), positions)


def record_attempt(catalog: Catalog, edge: str, attempt: Attempt) -> None:
    catalog.db.execute(
        "INSERT INTO attempts VALUES (NULL, :edge, :rung, :source_id, :draw, :passed, :meets_defaults, "
        ":strict, :details, :created_at)",
        {**asdict(attempt), "edge": edge, "details": json.dumps(attempt.details), "created_at": now()},
    )


def latest_attempt(catalog: Catalog, edges: Sequence[str | None]) -> int | None:
    """A number that changes whenever one of these edges is tested."""
    query = "SELECT MAX(id) FROM attempts WHERE edge IN (SELECT value FROM json_each(?))"
    latest: int | None = catalog.db.execute(query, [json.dumps(edges)]).fetchone()[0]
    return latest


def standings(catalog: Catalog, edges: Sequence[str]) -> list[Standing]:
    history: dict[str, list[Attempt]] = {edge: [] for edge in edges}
    rows = catalog.db.execute(
        "SELECT edge, rung, source_id, draw, passed, meets_defaults, strict, details FROM attempts "
        "WHERE edge IN (SELECT value FROM json_each(?)) ORDER BY id",
        [json.dumps(edges)],
    )
    for edge, rung, source, draw, passed, meets, strict, details in rows.fetchall():
        history[edge].append(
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
    return [Standing(history[edge]) for edge in edges]
