"""What every picture of a circuit shows, in one wording and one set of styles."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property

from rich.cells import chop_cells

from mistudio_mcp.capture.view import SHOWN_TOKENS, interleaved
from mistudio_mcp.circuits.circuit import Circuit, Link
from mistudio_mcp.circuits.pictures.crossings import Crossing, strongest_crossings
from mistudio_mcp.circuits.pictures.layout import arrange
from mistudio_mcp.circuits.structure import Member
from mistudio_mcp.circuits.views import top_tokens
from mistudio_mcp.features.examples import Excerpt, top_examples
from mistudio_mcp.graph.evidence import CLAIMED, NOT_VALIDATED, Rung, disclosure, language_warning
from mistudio_mcp.graph.nodes import Node

LINE_CELLS = 27
EXAMPLES = 6
THINNEST, THICKEST = 1.2, 5.5

Facts = list[tuple[str, str]]


@dataclass(frozen=True)
class Style:
    legend: str
    colour: str
    dashes: tuple[int, ...] = ()


VALIDATED = Style(Rung.VALIDATED.language, "#0b4f8a")
CARRIED = Style(f"{Rung.VALIDATED.language}, of type persistence", "#7db8e0")
SUGGESTED = Style(Rung.ATTRIBUTION.language, "#c98300", (7, 4))
ASSOCIATED = Style(Rung.ASSOCIATED.language, "#7a828c", (2, 3))
UNVERIFIED = Style(CLAIMED, "#9b6bc0", (9, 3, 2, 3))
FAILED = Style(NOT_VALIDATED, "#cc3d2e", (3, 6))
STYLES = (VALIDATED, CARRIED, SUGGESTED, ASSOCIATED, UNVERIFIED, FAILED)


def visible(text: str) -> str:
    """On one line, with control characters spelled out."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in text)


def quoted(tokens: list[str]) -> str:
    return " ".join(f"\u201c{visible(token)}\u201d" for token in tokens)


def figure(value: float | None, style: str = ".3g") -> str:
    return "n/a" if value is None else format(value, style)


@dataclass(frozen=True)
class Box:
    member: Member
    tokens: list[str]

    @property
    def title(self) -> str:
        node = self.member.node
        return f"{node.layer}: cluster of {len(node.indices)}" if node.cluster_id else self.member.title

    @property
    def name(self) -> str:
        return visible(self.member.label or "") or quoted(self.tokens)

    @property
    def lines(self) -> list[str]:
        """The name as it fits in a box."""
        lines = chop_cells(self.name, LINE_CELLS)
        if len(lines) > 1 and (cut := lines[0].rfind(" \u201c" if not self.member.label else " ")) > 0:
            lines = [self.name[:cut], *chop_cells(self.name[cut + 1 :], LINE_CELLS)]
        return lines if len(lines) <= 2 else [lines[0], f"{lines[1][:-1]}\u2026"]


@dataclass(frozen=True)
class Arrow:
    link: Link
    up: int
    down: int
    width: float

    @property
    def style(self) -> Style:
        link = self.link
        if link.rung == Rung.VALIDATED:
            return CARRIED if link.type == "persistence" else VALIDATED
        if link.standing.tested_and_failed:
            return FAILED
        return SUGGESTED if link.rung == Rung.ATTRIBUTION else UNVERIFIED if link.claimed_rung else ASSOCIATED

    @property
    def via(self) -> str | None:
        """For an edge across positions, its heads."""
        if self.link.type != "attention_mediated":
            return None
        heads = self.link.measured().heads_between(self.link.edge.up, self.link.edge.down)
        return " ".join(f"{layer}.{number}" for layer, number in heads) or "attention"

    @property
    def facts(self) -> Facts:
        link, stated = self.link, self.link.stated
        cited = f", {link.validation.source_id}" if link.rung == Rung.VALIDATED and link.validation else ""
        facts = [("Evidence", f"rung {link.rung:d}, {link.language}{cited}"), ("Type", link.type)]
        facts += [("Into", link.edge.port)] if link.edge.port else []
        if self.via:
            distance = (stated.type_signals or {}).get("typical_distance")
            facts.append(
                ("Carried by", self.via + (f"; typical distance {distance}" if isinstance(distance, int) else ""))
            )
        if link.claimed_rung:
            facts.append(
                ("Claimed, not measured", f"rung {link.claimed_rung}, effect size {figure(stated.effect_size)}")
            )
        if stated.tested_and_failed:
            facts.append(("Reported by its document", NOT_VALIDATED))
        if stats := stated.coactivation:
            heldout = {True: "replicated", False: "not replicated", None: "not tested"}[stats.replicated_heldout]
            adjusted = (stats.model_extra or {}).get("token_adjusted_pmi")
            given_token = f" ({figure(adjusted, '.2f')} given the token)" if isinstance(adjusted, float) else ""
            pmi = f"PMI {figure(stats.pmi)}{given_token} over {figure(stats.support, ',')} tokens"
            facts.append(("Co-firing", f"{pmi}; held-out: {heldout}"))
        if gradient := link.attribution:
            score, controls = (figure(gradient.details[key]) for key in ("score", "control_threshold"))
            facts.append(
                ("Attribution", f"{score} against {controls} for controls; {gradient.details['reason'] or 'supported'}")
            )
        draws = set()
        for attempt in link.standing.at(Rung.VALIDATED):
            test = attempt.details
            share, tokens = ("head", "the linked tokens") if self.via else ("direct", "the upstream one's tokens")
            outcome = (
                f"{link.standing.verdict(attempt)}: effect size {figure(test['effect_size'])} against a null of "
                f"{figure(test['null_threshold'])}; a drop in {test['sign_consistency']:.0%} of {test['n_prompts']} "
                f"prompts; {share} share {figure(test[f'{share}_share'], '.0%')}; the downstream unit fires on "
                f"{test['cofire_rate']:.0%} of {tokens}; {attempt.source_id}"
            )
            facts.append(("The same intervention again" if attempt.draw in draws else "Intervention", outcome))
            draws.add(attempt.draw)
        return facts


def _heading(node: Node) -> str:
    return (
        node.kind if node.kind in ("embed", "output") else f"{'layer' if node.dictionary else node.kind} {node.layer}"
    )


def effect_of(link: Link) -> float | None:
    return link.validation.details["effect_size"] if link.validation else None


class Scene:
    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.name = visible(circuit.about.name)
        self.nodes = [Box(member, self._tokens(member)) for member in circuit.members]
        self.largest_effect = max((abs(effect_of(link) or 0) for link in circuit.links), default=0)
        self.arrows = [
            Arrow(link, link.connection.up, link.connection.down, self._width(link)) for link in circuit.links
        ]
        # The best evidence is drawn last, on top.
        self.arrows.sort(key=lambda arrow: (-STYLES.index(arrow.style), arrow.width))
        self.styles = [style for style in STYLES if any(arrow.style == style for arrow in self.arrows)]
        sites = sorted({member.node.site for member in circuit.members}, key=lambda site: site.order)
        columns = [sites.index(member.node.site) for member in circuit.members]
        self.layout = arrange(columns, [(arrow.up, arrow.down) for arrow in self.arrows])
        self.headings = {column: _heading(m.node) for column, m in zip(columns, circuit.members, strict=True)}

    def _tokens(self, member: Member) -> list[str]:
        lists = [top_tokens(self.circuit, member, feature) for feature in member.features]
        return interleaved(lists, SHOWN_TOKENS)

    def _width(self, link: Link) -> float:
        return THINNEST + (THICKEST - THINNEST) * abs(effect_of(link) or 0) / max(self.largest_effect, 0.1)

    @property
    def verdict(self) -> str:
        return f"Rung {self.circuit.rung:d}: {self.circuit.language}"

    @property
    def manifest_ids(self) -> list[str]:
        tests = (link.validation.source_id for link in self.circuit.links if link.validation)
        return list(dict.fromkeys([*self.circuit.rung_manifest_ids, *tests]))

    @property
    def width_legend(self) -> str:
        if not self.largest_effect:
            return "No effect has been measured."
        return f"Width shows the measured effect size, up to {self.largest_effect:.2f}."

    @cached_property
    def examples(self) -> list[list[Excerpt]]:
        """Per node. Empty without a capture."""
        capture, nodes = self.circuit.capture, [member.node for member in self.circuit.members]
        units = [node for node in nodes if node.is_unit]
        found = dict(zip(units, top_examples(capture, units, EXAMPLES), strict=True)) if capture else {}
        return [found.get(node, []) for node in nodes]

    @cached_property
    def crossings(self) -> list[Crossing | None]:
        """Per arrow across positions, its strongest example. None for the others, or without a capture."""
        return strongest_crossings(self.circuit.capture, [arrow.link.edge for arrow in self.arrows])

    @property
    def facts(self) -> Facts:
        circuit, about = self.circuit, self.circuit.about
        model = about.model
        facts = [
            ("Evidence", ", ".join([self.verdict, *circuit.rung_manifest_ids])),
            ("Size", f"{len(self.nodes)} members, {len(self.arrows)} edges"),
            ("Model", " ".join(filter(None, [model.hf_id, model.revision or model.fingerprint])) or "not named"),
            *(
                (f"SAE, layer {s.layer}", " ".join(filter(None, [s.source_hint, s.fingerprint])) or "not named")
                for s in (entry.stated for entry in circuit.structure.saes)
            ),
        ]
        if source := about.discovery:
            thresholds = [f"{name} {value:g}" for name, value in (source.thresholds or {}).items()]
            facts.append(
                ("Discovery", "; ".join(filter(None, [source.mode, source.split, *thresholds, source.corpus_ref])))
            )
        for test in circuit.faithfulness_tests:
            ratios = (
                _ratio(name, test.summary[name], test.summary[f"{name}_interval"])
                for name in ("necessity", "sufficiency")
            )
            settings = (
                f"{name} {test.summary[name]}" for name in ("sufficiency_k", "ablate_all_n") if test.summary[name]
            )
            facts.append(("Faithfulness", "; ".join([*ratios, *settings, test.summary["reason"], test.id])))
        if (tally := circuit.faithfulness) and tally["failed_manifests"]:
            failed = ", ".join(tally["failed_manifests"])
            facts.append(
                ("Attempts", f"{tally['passes']} of {tally['attempts']} on these features passed; failed: {failed}")
            )
        if claim := about.faithfulness:
            facts.append(
                (
                    "Faithfulness",
                    f"{CLAIMED}: necessity {figure(claim.necessity)}, sufficiency {figure(claim.sufficiency)}",
                )
            )
        if verdict := circuit.genetics:
            facts.append(("Genetics", f"On {verdict['behavior']}: {verdict['language']} {verdict['manifest_id']}"))
        if band := about.calibration:
            facts.append(
                (
                    "Calibration",
                    f"{band.manifest_ref if circuit.band_is_measured else CLAIMED}: "
                    f"onset {band.onset:g}, sweet spot {band.sweet_spot:g}, cliff {band.cliff:g}",
                )
            )
        if warning := language_warning(f"{about.name} {about.narrative or ''}", circuit.rung):
            facts.append(("Wording", warning))
        if all(member.node.is_unit for member in circuit.members):
            facts.append(("Limit", disclosure(link.edge.positions for link in circuit.links)))
        return facts


def _ratio(name: str, value: float | None, interval: list[float] | None) -> str:
    return f"{name} {figure(value, '.2f')}" + (f" (95%: {interval[0]:.2f} to {interval[1]:.2f})" if interval else "")
