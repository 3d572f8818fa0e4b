"""What may be said of each finding, and of all six together."""

from collections.abc import Mapping, Sequence, Set
from itertools import takewhile

from mistudio_mcp.genetics.e_values import LARGEST_SPOKEN, spoken
from mistudio_mcp.genetics.results import (
    AllelicSeries,
    ConfoundingSensitivity,
    Finding,
    InstrumentValidity,
    ProtocolVerdict,
    Rescue,
)
from mistudio_mcp.genetics.schemas import CODES, Criterion
from mistudio_mcp.schema import Json

TITLES: dict[Criterion, str] = {
    "epistasis": "Epistasis",
    "rescue": "Rescue",
    "knockout_order": "Knockout ordering",
    "instrument_validity": "Instrument validity",
    "confounding_sensitivity": "Confounding sensitivity",
    "allelic_series": "Allelic series",
}
TRANSITIONS: dict[str, tuple[Criterion, ...]] = {
    "suggestive -> mechanistically supported": ("rescue",),
    "mechanistically supported -> triangulated": ("epistasis", "knockout_order", "allelic_series"),
    "triangulated -> validated": ("instrument_validity", "confounding_sensitivity"),
}
_PATHWAY: tuple[Criterion, ...] = ("epistasis", "rescue", "knockout_order")
_PASSED = {
    "epistasis": "Components interact non-additively",
    "rescue": "Deficit is reversible",
    "knockout_order": "Knockouts follow the predicted order, as a purely additive set's would too",
    "instrument_validity": "The instruments' mean effect passes through the members",
}


def language_of(name: Criterion, finding: Finding) -> str:
    label = f"{TITLES[name]} ({CODES[name]})"
    if finding.status == "not_testable":
        return f"{label} not testable: {finding.reason}."
    clauses = [f"{label} tested, not met"] if finding.status == "fail" else [_PASSED.get(name, "")]
    if isinstance(finding, Rescue) and finding.status == "pass":
        clauses += finding.reason.split("; ")[1:]
    if isinstance(finding, InstrumentValidity) and finding.status == "pass":
        clauses.append(_of_estimates(finding))
    if isinstance(finding, ConfoundingSensitivity) and (effect := finding.necessity):
        limit, verb = spoken(effect.e_value_ci), "=" if effect.e_value <= LARGEST_SPOKEN else "is"
        clauses.append(f"E-value {verb} {spoken(effect.e_value)} ({limit} at the confidence limit)")
        if finding.status == "pass":
            rise = " the rise that ablation brings" if effect.difference < 0 else " the effect"
            clauses.append(f"a confounder of strength {limit} is required to explain{rise} away")
        elif effect.e_value_ci < 2:
            clauses.append("the finding is sensitive to unmeasured confounding")
    if isinstance(finding, AllelicSeries) and finding.status == "pass":
        clauses.append(f"Effect is monotonic across {len(finding.series)} ablation types")
    return f"{label} met. " * (finding.status == "pass") + "; ".join(filter(None, clauses)) + "."


def _of_estimates(finding: InstrumentValidity) -> str:
    if finding.estimates_agree is None:
        return f"the IV estimate is {finding.iv_estimate:.3g}"
    if finding.estimates_agree:
        return "IV and OLS estimates agree, so there is no sign of unmeasured confounding on this pathway"
    naive = f"the naive estimate of {finding.ols_estimate:.3g} looks confounded"
    return f"{naive}; the IV estimate is {finding.iv_estimate:.3g}"


def verdict(findings: Mapping[Criterion, Finding], skipped: Sequence[Criterion], sets_tried: int) -> ProtocolVerdict:
    passed = {name for name, finding in findings.items() if finding.status == "pass"}
    sensitivity = findings.get("confounding_sensitivity")
    if (
        isinstance(sensitivity, ConfoundingSensitivity)
        and sensitivity.necessity
        and sensitivity.necessity.difference < 0
    ):
        passed.discard("confounding_sensitivity")  # A robust rise is no evidence that the members do the task.
    sentences = ["Circuit has genetic-pathway structure."] if passed.issuperset(_PATHWAY) else []
    sentences += [
        findings[name].language if name in findings else f"{TITLES[name]} ({code}) not tested: it was skipped."
        for name, code in CODES.items()
    ]
    sentences += [f"{sets_tried} sets of components have been tested on this behaviour."] * (sets_tried > 1)
    return ProtocolVerdict(
        criteria={name: finding.model_dump(mode="json") for name, finding in findings.items()},
        skipped=list(skipped),
        not_testable=[name for name, finding in findings.items() if finding.status == "not_testable"],
        language=" ".join([*sentences, "This awards no tier and moves no rung."]),
        strengthens=_strengthened(passed, {name for name, finding in findings.items() if finding.status == "fail"}),
    )


def _strengthened(passed: Set[Criterion], failed: Set[Criterion]) -> list[Json]:
    """A tier stands on those below it, so a failure stops its own transition and all later ones."""
    open_transitions = takewhile(lambda item: failed.isdisjoint(item[1]), TRANSITIONS.items())
    return [
        {"transition": transition, "criteria": [CODES[name] for name in names if name in passed]}
        for transition, names in open_transitions
        if not passed.isdisjoint(names)
    ]
