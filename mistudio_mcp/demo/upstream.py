"""Growing a connected circuit backwards from one feature, as an agent would, along the edges that compute."""

from collections import Counter
from collections.abc import Mapping

from mistudio_mcp.demo.client import Session
from mistudio_mcp.schema import Json

PARTNERS_TESTED = 8
ROUNDS = 2
SOURCES_FOLLOWED = 2


def is_validated(edge: Json) -> bool:
    return bool(edge["rung"] == 2 and edge["passed"])


def _is_readable(edge: Json) -> bool:
    """Its target follows a context, and its source fires on a token that begins that context."""
    return edge["up"]["top_tokens"][0] in edge["down"].get("preceded_by", [])


async def upstream_of_best_target(session: Session, runs: Mapping[str, Json], tested: list[Json]) -> list[Json]:
    """Validated edges into one feature, and into its sources. Fewer than half only carry a feature forward. `runs` has
    the limits within which each run is searched."""
    computing = [edge for edge in tested if is_validated(edge) and edge["type"] != "persistence" and edge["sign"] > 0]
    if not computing:
        return []
    n_sources = Counter(edge["down"]["node"] for edge in computing)
    best = max(
        computing, key=lambda e: (_is_readable(e), n_sources[e["down"]["node"]], e["down"]["layer"], e["effect_size"])
    )
    found, targets = {_key(best): best}, [best["down"]["node"]]
    for _ in range(ROUNDS):
        edges = [edge for run in runs.items() for edge in await _validated_into(session, *run, targets)]
        edges.sort(key=lambda edge: (edge["type"] == "persistence", -edge["effect_size"]))
        for edge in edges:
            n_carried = sum(own["type"] == "persistence" for own in [*found.values(), edge])
            if edge["type"] != "persistence" or 2 * n_carried <= len(found):
                found.setdefault(_key(edge), edge)
        sources = [edge["up"] for edge in sorted(edges, key=lambda edge: -edge["effect_size"]) if _key(edge) in found]
        nearest = max((source["layer"] for source in sources), default=None)
        targets = list(dict.fromkeys(s["node"] for s in sources if s["layer"] == nearest))[:SOURCES_FOLLOWED]
    return list(found.values())


def _key(edge: Json) -> tuple[str, str, bool]:
    return edge["up"]["node"], edge["down"]["node"], edge["type"] == "attention_mediated"


async def _validated_into(session: Session, run_id: str, limits: Json, targets: list[str]) -> list[Json]:
    keys = []
    for target in targets:
        page = await session.call(
            "get_discovery_results", run_id=run_id, involving={"node": target}, limit=60, **limits
        )
        incoming = [candidate for candidate in page["candidates"] if candidate["down"]["node"] == target]
        keys += [[candidate["up"]["node"], target] for candidate in incoming[:PARTNERS_TESTED]]
    if not keys:
        return []
    result = await session.job("Trace upstream", "validate_circuit_edges", run_id=run_id, candidate_keys=keys)
    return [edge for edge in result["edges"] if is_validated(edge) and edge["sign"] > 0]


def as_circuit(edges: list[Json]) -> Json:
    """The members and edges that create_circuit takes."""
    ends = sorted((edge[end] for edge in edges for end in ("up", "down")), key=lambda end: end["layer"])
    return {
        "members": [{"node": name} for name in dict.fromkeys(end["node"] for end in ends)],
        "edges": [
            {end: {"node": edge[end]["node"]} for end in ("up", "down")} | {"type": edge["type"]} for edge in edges
        ],
    }
