"""The demo's results, for a person to read. Tokens come from the corpus, so nothing is read as markup."""

from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mistudio_mcp.schema import Json


def _number(value: float | None, style: str = ".2f") -> str:
    return "n/a" if value is None else format(value, style)


def show_facts(console: Console, title: str, facts: dict[str, str]) -> None:
    console.print(f"\n{title}", style="bold")
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    for name, fact in facts.items():
        table.add_row(Text(f"  {name}", "dim"), Text(fact))
    console.print(table)


def show_capture(console: Console, estimate: Json, capture: Json) -> None:
    events = sum(layer["events"] for layer in capture["layers"])
    facts = {
        "Text": f"{capture['n_documents']:,} documents, {capture['n_tokens']:,} tokens; "
        f"{capture['split']['n_heldout']:,} documents held out",
        "Events": f"{events:,} (estimated: {estimate['estimate']['events']:,})",
    }
    for layer in capture["layers"]:
        facts[f"Layer {layer['layer']}"] = (
            f"{layer['l0']:.0f} features a token explain {_number(layer['variance_explained'], '.0%')} of the variance"
        )
    show_facts(console, "Capture", facts)


def show_discovery(console: Console, title: str, report: Json) -> None:
    counts, null, replication = report["counts_by_stage"], report["null_summary"], report["replication"]
    facts = {
        "Pairs": f"{counts['pairs_considered']:,} considered, {counts['post_support']:,} with support, "
        f"{counts['post_fdr']:,} after FDR, {counts['candidates']:,} shortlisted",
        "Null": null["method"],
        "Null audit": f"real shifts of {null['audited_pairs']} pairs have {_number(null['mean_ratio'])} times the "
        f"analytic mean and {_number(null['variance_ratio'])} times the variance",
        "FDR": f"{report['fdr']['method']}, q = {report['fdr']['q']}",
        "Replication": f"{_number(replication['rate'], '.0%')} of survivors and "
        f"{_number(replication['shortlist']['rate'], '.0%')} of the shortlist, on held-out documents",
        "Caps": f"{report['caps']['beyond_shortlist']:,} survivors lie beyond the shortlist, and are kept",
        "Limit": report["lag0_disclosure"],
    }
    show_facts(console, f"Discovery {title}", facts)


def described(unit: Json) -> str:
    if "follows" in unit:
        words = " ".join(["context", *["after"] * bool(unit["preceded_by"]), *map(repr, unit["preceded_by"][:2])])
    else:
        words = " ".join(map(repr, unit["top_tokens"][:3]))
    return f"{unit['layer']}:{unit['feature_idx']} ({words})"


def show_edges(console: Console, attribution: Json, validation: Json, reproduction: Json | None) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in attribution["supported_by_type"].items()) or "none"
    facts = {"Attribution": f"{attribution['n_scored']} candidates scored; supported: {kinds}"}
    for name, ordering in (("By PMI", "coact"), ("By attribution", "attr")):
        if counts := validation["by_ordering"].get(ordering):
            facts[name] = f"{counts['passed']} of {counts['tested']} tested edges passed"
    if interval := validation["uplift_interval"]:
        facts["Uplift"] = f"{validation['uplift']:+.2f} (95% interval {interval[0]:+.2f} to {interval[1]:+.2f})"
    facts["Correction"] = f"false discovery rate {validation['fdr_q']:.0%}; {validation['n_undecided']} undecided"
    facts["Manifest"] = validation["manifest_id"]
    if reproduction:
        outcome = "reproduces" if reproduction["within_tolerance"] else "DOES NOT reproduce"
        facts["Manifest"] += f" {outcome} (largest difference {max(d['delta'] for d in reproduction['deltas']):.1g})"
    show_facts(console, "Validation", facts)

    table = Table("Upstream layer:feature, top tokens", "Downstream", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("Effect", "Null", "Direct"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Type", no_wrap=True)
    table.add_column("Evidence")
    for edge in sorted(validation["edges"], key=lambda edge: (not edge["passed"], -abs(edge["effect_size"] or 0))):
        earned = edge["passed"] and edge["rung"] >= 2
        table.add_row(
            Text(described(edge["up"])),
            Text(described(edge["down"])),
            _number(edge["effect_size"]),
            _number(edge["null_threshold"]),
            _number(edge["direct_share"], ".0%"),
            edge["type"] or "not measured",
            Text(edge["rung_language"], "green") if earned else Text(edge["reason"].partition(":")[0], "yellow"),
        )
    console.print(table)


def show_key(console: Console) -> None:
    console.print(
        "Effect: how far the downstream feature drops, in units of its usual size, when the upstream one is "
        "suppressed. Null: the most that an unrelated direction moved it. Direct: the part of the drop that "
        "the skip connection carries; from 50%, the feature is mostly carried forward (persistence).",
        style="dim",
    )


def show_circuit(console: Console, circuit: Json, faithfulness: Json, paths: list[str]) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(edge["type"] for edge in circuit["edges"]).items())
    facts = {"Size": f"{circuit['n_members']} features, {circuit['n_edges']} edges: {kinds}"}
    for name in ("necessity", "sufficiency"):
        if interval := faithfulness[f"{name}_interval"]:
            facts[name.capitalize()] = (
                f"{faithfulness[name]:.2f} (95% interval {interval[0]:.2f} to {interval[1]:.2f}); "
                f"random features reach {faithfulness['control'][name]['max']:.2f}"
            )
    facts["Faithfulness"] = faithfulness["reason"]
    facts["Evidence"] = ", ".join(
        [f"rung {circuit['rung']}: {circuit['rung_language']}", *circuit["rung_manifest_ids"][:1]]
    )
    facts["Claim"] = circuit["claim"]
    show_facts(console, f"Circuit: {circuit['name']}", facts)
    for name, path in zip(("Picture", "Page"), paths, strict=True):
        console.print(f"  {name}: {path}", soft_wrap=True)
