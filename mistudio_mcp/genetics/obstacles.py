"""Why nothing that is measured on a behaviour would mean anything."""

from mistudio_mcp.genetics.lab import NEGLIGIBLE, Lab
from mistudio_mcp.graph.evidence import UNRESOLVED

LEAST_EXAMPLES = 8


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
