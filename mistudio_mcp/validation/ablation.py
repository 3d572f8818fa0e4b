"""The experiment on a whole circuit. It needs only what a manifest holds.

Each lower layer is ablated in turn, on the stream as the layers before it have left it: a feature that
is carried forward would otherwise be subtracted twice. The top layer is read and never ablated.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import kl_div, normalize

from mistudio_mcp.engine.interventions import Edit, Intervention
from mistudio_mcp.engine.runner import CleanRun, Runner, Trial
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.schema import Json, Model

OUTPUT_CONTROLS = 4


class CircuitDesign(Model):
    lower: dict[int, list[int]]
    """The members' features on each ablated layer."""
    top_layer: int
    top_units: list[list[int]]
    controls: list[dict[int, list[int]]]
    """Each has one stand-in for every feature in `lower`."""
    with_sufficiency: bool
    k_nonmembers: int | None
    ablate_all_n: int | None


class CircuitPrompt(Model):
    document: int
    heldout: bool
    tokens: list[int]
    ablated_positions: list[int]
    """The counted tokens."""
    read_positions: list[list[int]]
    """Where each top unit fired."""


@torch.no_grad()
def ablate(
    runner: Runner,
    saes: Mapping[int, SaeAdapter],
    design: CircuitDesign,
    prompts: Sequence[CircuitPrompt],
    progress: Callable[[float], None],
) -> list[Json]:
    """Per prompt: the fields of `Outcomes`, each top unit's part in two of them, and the shifts of the output."""
    cleans = runner.clean_runs([prompt.tokens for prompt in prompts], list(design.lower))
    masks = {layer: _masks(saes[layer], layer, design, prompts, cleans) for layer in design.lower}
    rows = []
    for prompt, clean in zip(prompts, cleans, strict=True):
        rows.append(_Ablations(runner, saes, design, masks, prompt, clean).measure())
        progress(len(rows) / len(prompts))
    return rows


def _masks(
    sae: SaeAdapter, layer: int, design: CircuitDesign, prompts: Sequence[CircuitPrompt], cleans: Sequence[CleanRun]
) -> dict[str, Tensor]:
    """Where a number of non-members is given, those with the most activation on the prompts are taken."""
    parts = (clean.residuals[layer][prompt.ablated_positions] for prompt, clean in zip(prompts, cleans, strict=True))
    mass = torch.stack([sae.activations(rows).sum(0) for rows in parts]).sum(0)
    members = torch.zeros_like(mass, dtype=torch.bool)
    members[design.lower[layer]] = True
    rank = mass.masked_fill(members, -1).argsort(descending=True, stable=True).argsort()

    def strongest(n: int | None) -> Tensor:
        return ~members & (rank < (n or len(mass)))

    return {
        "members": members,
        "nonmembers": strongest(design.k_nonmembers),
        "all": members | strongest(design.ablate_all_n),
    }


class _Ablations:
    def __init__(
        self,
        runner: Runner,
        saes: Mapping[int, SaeAdapter],
        design: CircuitDesign,
        masks: Mapping[int, dict[str, Tensor]],
        prompt: CircuitPrompt,
        clean: CleanRun,
    ) -> None:
        self._runner, self._saes, self._design, self._masks = runner, saes, design, masks
        self._prompt, self._clean = prompt, clean
        self._read = sorted({position for positions in prompt.read_positions for position in positions})
        self._member_activations: dict[tuple[str, int], Tensor] = {}
        self._member_norms: dict[tuple[str, int], Tensor] = {}

    def measure(self) -> Json:
        design, n = self._design, len(self._design.controls)
        first = ["all", "members", *(["nonmembers"] if design.with_sufficiency else [])]
        by_unit = self._top_units([self._removing(name) for name in first])
        clean, without_all, without_members, *alone = by_unit.sum(1).tolist()
        # The controls need the norms that those runs have just seen.
        removed = [self._like_members(control, "members", "subtract") for control in design.controls]
        kept = [
            [*self._removing("nonmembers", "members"), *self._like_members(control, "nonmembers", "add")]
            for control in (design.controls if design.with_sufficiency else [])
        ]
        controls = self._top_units([*removed, *kept]).sum(1).tolist()
        shifted = [value + clean - controls[0] for value in controls[1:]]  # Each batch has its own clean row.
        return {
            "clean": clean,
            "without_all": without_all,
            "without_members": without_members,
            "without_controls": shifted[:n],
            "members_alone": alone[0] if alone else None,
            "controls_alone": shifted[n:] if alone else None,
            "units_clean": by_unit[0].tolist(),
            "units_without_members": by_unit[2].tolist(),
            "output_kl": self._output_shifts([self._removing("members"), *removed[:OUTPUT_CONTROLS]]),
        }

    def _removing(self, *names: str) -> list[Intervention]:
        def contribution(layer: int, residual: Tensor) -> Tensor:
            sae, masks = self._saes[layer], self._masks[layer]
            if len(names) == 1:
                features = self._design.lower[layer]
                self._member_activations[names[0], layer] = sae.activations(residual)[:, features]
                self._member_norms[names[0], layer] = sae.contribution(residual, features).norm(dim=-1, keepdim=True)
            return sae.masked_contribution(residual, torch.stack([masks[name] for name in names]).any(0))

        positions = self._prompt.ablated_positions
        return [
            Intervention(layer, positions, "subtract", partial(contribution, layer)) for layer in self._design.lower
        ]

    def _like_members(self, control: Mapping[int, list[int]], run: str, edit: Edit) -> list[Intervention]:
        """Each stand-in takes its member's activations in that run, and together they take the members' norm."""
        interventions = []
        for layer, features in control.items():
            mixture = self._member_activations[run, layer] @ self._saes[layer].decoder[features]
            vectors = normalize(mixture, dim=-1) * self._member_norms[run, layer]
            interventions.append(Intervention(layer, self._prompt.ablated_positions, edit, vectors))
        return interventions

    def _top_units(self, variants: Sequence[Sequence[Intervention]]) -> Tensor:
        """[1 + variants, top units], clean first: each unit summed over the tokens where it fired."""
        design, sae = self._design, self._saes[self._design.top_layer]
        (reading,) = self._runner.read([Trial(self._clean, variants, design.top_layer, self._read)])
        rows = [[self._read.index(position) for position in positions] for positions in self._prompt.read_positions]
        totals = []
        for residual in [reading.clean, *reading.edited]:
            activations = sae.activations(residual)
            totals.append(
                torch.stack(
                    [activations[at][:, unit].amax(-1).sum() for at, unit in zip(rows, design.top_units, strict=True)]
                )
            )
        return torch.stack(totals).cpu().double()

    def _output_shifts(self, variants: Sequence[Sequence[Intervention]]) -> list[float]:
        """The mean KL divergence of the next token from the clean run's, at the tokens read."""
        model = self._runner.model
        (reading,) = self._runner.read([Trial(self._clean, variants, len(model.blocks) - 1, self._read)])
        clean = model.logits(reading.clean).log_softmax(-1)
        shifts = (
            kl_div(model.logits(rows).log_softmax(-1), clean, log_target=True, reduction="batchmean")
            for rows in reading.edited
        )
        return [max(0.0, float(shift)) for shift in shifts]
