"""The plan for ablating a set of features, on a corpus or on a behaviour."""

from collections.abc import Mapping
from itertools import chain, zip_longest

import numpy as np
from pydantic import Field

from mistudio_mcp.behaviors.schemas import Ablation
from mistudio_mcp.errors import Refusal
from mistudio_mcp.experiments.controls import draw_matched
from mistudio_mcp.experiments.corpus import Sampler
from mistudio_mcp.graph.evidence import MIN_NULL_SAMPLES, MIN_PROMPTS
from mistudio_mcp.graph.nodes import Dictionary, Node
from mistudio_mcp.schema import Array, Json, Model, is_none

CONTROLS = 20


class AblatedSae(Model):
    dictionary: Dictionary
    members: list[int]
    controls: list[list[int]]
    """Each has one stand-in for every member."""


class Wiring(Model):
    """A circuit that is run in a basis, as a trace's is."""

    members: list[Node]
    circuit: list[int]
    """Its elements, strongest first."""
    controls: list[list[int]]


class CircuitDesign(Model):
    ablated: list[AblatedSae]
    wiring: Wiring | None = Field(default=None, exclude_if=is_none)
    """In place of `ablated`."""
    top_units: list[Node] = Field(default_factory=list)
    """Read where they fired. Empty when a behaviour is read."""
    behavior: Json | None = None
    """Its id, name and metric. Its examples are the prompts."""
    with_sufficiency: bool
    k_nonmembers: int | None
    ablate_all_n: int | None
    ablation: Ablation = "zero"
    seed: int = 0
    """For the donors."""
    least_ratio: float = 0
    """What each ratio must reach."""


class CircuitPrompt(Model):
    document: int
    heldout: bool
    tokens: list[int]
    ablated_positions: list[int]
    """The counted tokens."""
    read_positions: list[list[int]]
    """Where each top unit fired."""


def draw_controls(
    members: Mapping[Dictionary, list[int]], counts: Mapping[Dictionary, Array], rng: np.random.Generator
) -> list[AblatedSae]:
    """`counts` says how much each feature fires."""
    drawn = [{sae: _stand_ins(counts[sae], sae, own, rng) for sae, own in members.items()} for _ in range(CONTROLS)]
    return [
        AblatedSae(dictionary=sae, members=own, controls=[sets[sae] for sets in drawn]) for sae, own in members.items()
    ]


def draw_circuit_prompts(sampler: Sampler, top: list[Node], n: int, rng: np.random.Generator) -> list[CircuitPrompt]:
    """The top members take turns, so that a frequent one does not crowd out a rare one. Strong firings come first:
    most of a feature's firings are faint, and say little about what it stands for."""
    windows, chosen = sampler.windows, dict[int, CircuitPrompt]()
    queues = [
        chain(*(sampler.windows_with(tokens, rng, heldout_first=True) for tokens in (strong, sampler.tokens(unit))))
        for unit, strong in zip(top, sampler.strong_tokens(top), strict=True)
    ]
    for window in chain.from_iterable(zip_longest(*queues)):
        if window is not None and (document := int(windows.document[window])) not in chosen:
            read = [sampler.positions(window, unit) for unit in top]
            length = 1 + max(chain.from_iterable(read))
            tokens = windows.tokens(window)[:length].tolist()
            if any(tokens == other.tokens for other in chosen.values()):
                continue
            chosen[document] = CircuitPrompt(
                document=document,
                heldout=bool(windows.heldout[window]),
                tokens=tokens,
                ablated_positions=[position for position in sampler.positions(window) if position < length],
                read_positions=read,
            )
        if len(chosen) == n:
            break
    if len(chosen) < MIN_PROMPTS:
        raise Refusal(
            f"Not testable: the top members fire in {len(chosen)} distinct contexts of this capture, and "
            f"{MIN_PROMPTS} are needed. Capture text on which they fire."
        )
    return list(chosen.values())


def _stand_ins(counts: Array, sae: Dictionary, members: list[int], rng: np.random.Generator) -> list[int]:
    """For each member, another live feature that fires about as much."""
    allowed = (counts > 0) & ~np.isin(np.arange(len(counts)), members)
    if allowed.sum() < max(MIN_NULL_SAMPLES, len(members)):
        raise Refusal(
            f"Not testable: layer {sae.site.layer} has only {allowed.sum()} other live features to draw controls from."
        )
    drawn = []
    for member in members:
        drawn.append(int(rng.choice(draw_matched(counts, allowed, counts[member], CONTROLS, rng))))
        allowed[drawn[-1]] = False
    return drawn
