"""Why nothing that is measured on a behaviour would mean anything."""

from mistudio_mcp.behaviors.schemas import Ablation
from mistudio_mcp.genetics.lab import MAJOR, NEGLIGIBLE, Lab
from mistudio_mcp.graph.evidence import UNRESOLVED

LEAST_EXAMPLES = 8
OR_ZERO = ', or use ablation="zero"'


def of_behavior(lab: Lab) -> str | None:
    if lab.n < LEAST_EXAMPLES:
        return f"intervals need {LEAST_EXAMPLES} examples, and there are {lab.n}"
    if why := lab.baseline.why_undecided:
        return f"it is open whether the model shows the behaviour: {why}"
    if not lab.baseline.shown:
        return "the model does not show the behaviour"
    if (share := lab.resolution / lab.size) >= NEGLIGIBLE:
        return (
            f"{UNRESOLVED}: rounding alone can move {share:.0%} of the behaviour, and the criteria turn on 5%. "
            'Register the model with dtype="float32", or give more examples'
        )
    return None


def of_ablation(lab: Lab, ablation: Ablation) -> str | None:
    """For a behaviour that the model shows."""
    if ablation == "zero" or (share := lab.removable_share(ablation)) >= MAJOR:
        return None
    donors, remedy = (
        ("the counterfactuals keep", "counterfactuals that don't call for the answer")
        if lab.behavior.has_counterfactuals
        else ("all the prompts share", "counterfactuals")
    )
    return (
        f"{ablation} ablation of everything moves {share:.0%} of the behaviour, under 10%, as it cannot remove what "
        f"{donors}. Give {remedy}"
    )
