"""What may be said of a circuit, in two sentences."""

from collections import Counter
from collections.abc import Sequence

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.link import Link
from mistudio_mcp.circuits.trials import Trial
from mistudio_mcp.graph.evidence import Rung
from mistudio_mcp.store.records import ManifestRecord

NAMED = 3


def claim_of(circuit: Circuit) -> str:
    tested = circuit.about.discovery and circuit.about.discovery.edges_tested
    was_selected = circuit.record.discovery_run_id and tested and tested > len(circuit.links)
    edges = _of_edges(circuit.links) + f"; its run had tested {tested}" * bool(was_selected)
    return f"{edges}. {'; '.join([_of_faithfulness(circuit.trials), *_of_genetics(circuit)])}."


def _listed(items: Sequence[str]) -> str:
    named = [*items[:NAMED], *[f"{len(items) - NAMED} more"] * (len(items) > NAMED)]
    return " and ".join(filter(None, [", ".join(named[:-1]), *named[-1:]]))


def _state(link: Link) -> str:
    if link.tally.against:
        return "did not validate"
    return "undecided" if link.tally.tests else "tested only loosely" if link.validation else "untested"


def _of_edges(links: Sequence[Link]) -> str:
    if not links:
        return "It has no edges"
    validated = [link for link in links if link.rung == Rung.VALIDATED]
    sentence = f"{len(validated)} of its {len(links)} edge{'s' * (len(links) > 1)} validated"
    if validated:
        subjects = list(dict.fromkeys(link.tally.passes[0].subject.title for link in validated))
        carried, inhibiting = sum(n.type == "persistence" for n in validated), sum(n.sign < 0 for n in validated)
        on_behavior, s = any(link.tally.passes[0].subject.behavior_id for link in validated), "s" * (inhibiting == 1)
        kinds = [f"{carried} only {'carries' if carried == 1 else 'carry'} a feature forward"]
        kinds *= any(link.edge.can_be_carried for link in validated)
        kinds += [f"{inhibiting} work{s} against it" if on_behavior else f"{inhibiting} inhibit{s}"] * bool(inhibiting)
        sentence += f" on {_listed(subjects)}" + f", of which {' and '.join(kinds)}" * bool(kinds)
    others = Counter(_state(link) for link in links if link.rung < Rung.VALIDATED)
    return sentence + "".join(f"; {count} {state}" for state, count in others.items())


def _with_figures(trial: Trial) -> str:
    test = trial.manifest.summary
    ratios = [f"{name} {test[name]:.2f}" for name in ("necessity", "sufficiency") if test[name] is not None]
    return f"{trial.subject.title} ({', '.join([*ratios, str(trial.tally)])})"


def _of_faithfulness(trials: Sequence[Trial]) -> str:
    passed, failed = (_listed([_with_figures(t) for t in trials if t.tally.holds == holds]) for holds in (True, False))
    if passed:
        return f"It passed the faithfulness test on {passed}" + f", and failed it on {failed}" * bool(failed)
    return f"It failed the faithfulness test on {failed}" if failed else "It has had no full faithfulness test"


def _of_genetics(circuit: Circuit) -> list[str]:
    """From the latest protocol on each behaviour."""
    runs = [circuit.workspace.catalog.get(ManifestRecord, name).summary for name in circuit.record.genetics_manifests]
    clauses = []
    for run in list({run["behavior_id"]: run for run in runs}.values())[-NAMED:]:
        failed = [name.replace("_", " ") for name, status in run["criteria"].items() if status == "fail"]
        n_met = sum(status == "pass" for status in run["criteria"].values())
        missed = f" and failed {', '.join(failed)}" * bool(failed)
        clauses.append(f'on "{run["behavior"]}" it met {n_met} of the 6 genetics criteria{missed}')
    return clauses
