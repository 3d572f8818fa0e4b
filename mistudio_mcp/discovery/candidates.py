"""What the tests of an edge say of it, in whichever kind of run it is."""

from mistudio_mcp.discovery.schemas import TypeBasis, ValidationView
from mistudio_mcp.graph.claims import EdgeType
from mistudio_mcp.graph.evidence import Rung
from mistudio_mcp.graph.standing import Standing
from mistudio_mcp.graph.subjects import CORPUS
from mistudio_mcp.schema import Json

PERSISTENCE_SHARE = 0.5


def type_for(share: float) -> EdgeType:
    return "persistence" if share >= PERSISTENCE_SHARE else "computed"


def _best_share(standing: Standing) -> tuple[float, TypeBasis] | None:
    sources: dict[TypeBasis, Rung] = {"intervention": Rung.VALIDATED, "gradient": Rung.ATTRIBUTION}
    for basis, rung in sources.items():
        for attempt in reversed(standing.at(rung)):
            if (share := attempt.details["direct_share"]) is not None:
                return share, basis
    return None


def _inhibits(standing: Standing) -> bool:
    validated = standing.earned_by(Rung.VALIDATED)
    return validated is not None and validated.sign < 0 and validated.subject == CORPUS


def edge_type(presumed: EdgeType, standing: Standing) -> EdgeType:
    """From the latest direct share that an intervention, or else a gradient, has given. An edge that has
    validated as inhibiting its target carries nothing forward."""
    if presumed == "attention_mediated":
        return presumed
    if _inhibits(standing):
        return "computed"
    return type_for(best[0]) if (best := _best_share(standing)) else presumed


def known_type(likely: EdgeType, basis: TypeBasis) -> EdgeType | None:
    """The weights alone are right about half the time."""
    return None if basis == "weights" else likely


def latest_validation(standing: Standing) -> ValidationView | None:
    attempts = standing.at(Rung.VALIDATED)
    if not attempts:
        return None
    latest = attempts[-1]
    return ValidationView(
        verdict=standing.verdict(latest),
        passed=standing.reads_as_pass(latest),
        effect_size=latest.details["effect_size"],
        direct_share=latest.details["direct_share"],
        manifest_id=latest.source_id,
        attempts=len(attempts),
        passes=sum(bool(attempt.passed) for attempt in attempts),
    )


def type_basis(standing: Standing, presumed: TypeBasis) -> TypeBasis:
    if _inhibits(standing):
        return "intervention"
    return best[1] if (best := _best_share(standing)) else presumed


def evidence_on(standing: Standing) -> Json:
    """Its part of a `Candidate`."""
    earned = standing.earned_by(Rung.VALIDATED)
    return {
        "validation": latest_validation(standing),
        "rung": standing.rung,
        "rung_language": standing.rung.language,
        "rung_manifest_id": earned.source_id if earned else None,
        "tally": standing.tally(Rung.VALIDATED).view if standing.at(Rung.VALIDATED) else None,
        "tested_and_failed": standing.tested_and_failed,
    }
