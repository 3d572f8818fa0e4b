"""Growing a connected circuit backwards from one feature, as an agent would."""

from mistudio_mcp.demo.client import Session
from mistudio_mcp.schema import Json

PARTNERS_TESTED = 8
ROUNDS = 2
SOURCES_FOLLOWED = 2


def _key(edge: Json) -> list[str]:
    return [edge["up"]["node"], edge["down"]["node"]]


def _is_about_a_word(end: Json) -> bool:
    """Such features are easier to read than those about punctuation."""
    return all(len(token) > 5 and token.strip().isalpha() for token in end["top_tokens"][:2])


async def upstream_of_best_target(session: Session, run_id: str) -> list[list[str]]:
    """The keys of the validated edges into a well-supported feature of the top layer, and into its sources."""
    ranked = (await session.call("get_discovery_results", run_id=run_id, ordering="attr", limit=40))["candidates"]
    validated = [candidate for candidate in ranked if candidate["rung"] == 2]
    if not validated:
        return []
    best = max(validated, key=lambda candidate: (candidate["down"]["layer"], _is_about_a_word(candidate["down"])))
    found, targets = [_key(best)], [best["down"]["node"]]
    for _ in range(ROUNDS):
        keys = [key for target in targets for key in await _edges_into(session, run_id, target)]
        if not keys:
            break
        result = await session.job("Trace upstream", "validate_circuit_edges", run_id=run_id, candidate_keys=keys)
        edges = sorted((e for e in result["edges"] if e["rung"] == 2 and e["passed"]), key=lambda e: -e["effect_size"])
        found += [_key(edge) for edge in edges if _key(edge) not in found]
        nearest = max((edge["up"]["layer"] for edge in edges), default=None)
        targets = [edge["up"]["node"] for edge in edges if edge["up"]["layer"] == nearest][:SOURCES_FOLLOWED]
    return found


async def _edges_into(session: Session, run_id: str, target: str) -> list[list[str]]:
    page = await session.call("get_discovery_results", run_id=run_id, involving={"node": target}, limit=60)
    incoming = [candidate for candidate in page["candidates"] if candidate["down"]["node"] == target]
    return [_key(candidate) for candidate in incoming[:PARTNERS_TESTED]]
