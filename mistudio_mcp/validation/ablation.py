"""The experiment on a whole circuit. It needs only what a manifest holds.

Each layer is ablated in turn, on the stream as the layers before it have left it: a feature that is carried
forward would otherwise be subtracted twice. Without a behaviour, the top layer is read and never ablated.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import kl_div, normalize

from mistudio_mcp.engine.interventions import Edit, Intervention
from mistudio_mcp.engine.precision import dithers
from mistudio_mcp.engine.runner import Runner, Trial
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.schema import Json, Model
from mistudio_mcp.validation.subjects import Row, Subject, Variants

OUTPUT_CONTROLS = 4


class CircuitDesign(Model):
    lower: dict[int, list[int]]
    """The members' features on each ablated layer."""
    top_layer: int
    top_units: list[list[int]]
    """Empty when a behaviour is read."""
    controls: list[dict[int, list[int]]]
    """Each has one stand-in for every feature in `lower`."""
    with_sufficiency: bool
    k_nonmembers: int | None
    ablate_all_n: int | None


@torch.no_grad()
def ablate(
    runner: Runner,
    saes: Mapping[int, SaeAdapter],
    design: CircuitDesign,
    subjects: Sequence[Subject],
    progress: Callable[[float], None],
) -> list[Json]:
    """Per prompt: the fields of `Outcomes`, each top unit's part in two of them, and the shifts of the output."""
    masks = {layer: _masks(total_activations(saes[layer], layer, subjects), layer, design) for layer in design.lower}
    results = []
    for subject in subjects:
        results.append(
            _measure(runner, design, subject, [_Ablations(saes, design, masks, row) for row in subject.rows])
        )
        progress(len(results) / len(subjects))
    return results


def total_activations(sae: SaeAdapter, layer: int, subjects: Sequence[Subject]) -> Tensor:
    rows = (row for subject in subjects for row in subject.rows)
    return torch.stack([sae.activations(row.clean.residuals[layer][row.ablated]).sum(0) for row in rows]).sum(0)


def _masks(mass: Tensor, layer: int, design: CircuitDesign) -> dict[str, Tensor]:
    """Where a number of non-members is given, those with the most activation on the prompts are taken."""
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
    """The interventions on one row."""

    def __init__(
        self, saes: Mapping[int, SaeAdapter], design: CircuitDesign, masks: Mapping[int, dict[str, Tensor]], row: Row
    ) -> None:
        self._saes, self._design, self._masks, self._positions = saes, design, masks, row.ablated
        self._clean = row.clean
        self._member_activations: dict[tuple[str, int], Tensor] = {}
        self._member_norms: dict[tuple[str, int], Tensor] = {}

    def removing(self, *names: str) -> list[Intervention]:
        def contribution(layer: int, residual: Tensor) -> Tensor:
            sae, masks = self._saes[layer], self._masks[layer]
            if len(names) == 1:
                features = self._design.lower[layer]
                self._member_activations[names[0], layer] = sae.activations(residual)[:, features]
                self._member_norms[names[0], layer] = sae.contribution(residual, features).norm(dim=-1, keepdim=True)
            return sae.masked_contribution(residual, torch.stack([masks[name] for name in names]).any(0))

        return [
            Intervention(layer, self._positions, "subtract", partial(contribution, layer))
            for layer in self._design.lower
        ]

    def dithered(self, dtype: torch.dtype) -> Variants:
        layer = min(self._design.lower)
        changes = dithers(self._clean.residuals[layer][self._positions], dtype)
        return [[Intervention(layer, self._positions, "add", change)] for change in changes]

    def controls(self) -> Variants:
        """For necessity, then for sufficiency. They need the norms that the members' runs have seen."""
        controls = self._design.controls
        kept = (
            [*self.removing("nonmembers", "members"), *self._like_members(control, "nonmembers", "add")]
            for control in (controls if self._design.with_sufficiency else [])
        )
        return [*(self._like_members(control, "members", "subtract") for control in controls), *kept]

    def _like_members(self, control: Mapping[int, list[int]], run: str, edit: Edit) -> list[Intervention]:
        """Each stand-in takes its member's activations in that run, and together they take the members' norm."""
        interventions = []
        for layer, features in control.items():
            mixture = self._member_activations[run, layer] @ self._saes[layer].decoder[features]
            vectors = normalize(mixture, dim=-1) * self._member_norms[run, layer]
            interventions.append(Intervention(layer, self._positions, edit, vectors))
        return interventions


def _measure(runner: Runner, design: CircuitDesign, subject: Subject, rows: Sequence[_Ablations]) -> Json:
    first, n = ["all", "members", *(["nonmembers"] if design.with_sufficiency else [])], len(design.controls)
    by_unit = subject.measure(runner, [[row.removing(name) for name in first] for row in rows])
    clean, without_all, without_members, *alone = by_unit.sum(1).tolist()
    variants = [row.controls() for row in rows]
    dithered = [row.dithered(runner.model.dtype) for row in rows]
    own_clean, *values = subject.measure(runner, [[*a, *b] for a, b in zip(variants, dithered, strict=True)]).sum(1)
    changes = [float(value - own_clean) for value in values]  # Each batch has its own clean row.
    shifted = [clean + change for change in changes[: len(variants[0])]]
    return {
        "clean": clean,
        "without_all": without_all,
        "without_members": without_members,
        "without_controls": shifted[:n],
        "members_alone": alone[0] if alone else None,
        "controls_alone": shifted[n:] if alone else None,
        "rounding": changes[len(shifted) :],
        "units_clean": by_unit[0].tolist(),
        "units_without_members": by_unit[2].tolist(),
        "output_kl": _output_shifts(
            runner, subject.rows[0], [rows[0].removing("members"), *variants[0][:OUTPUT_CONTROLS]]
        ),
    }


def _output_shifts(runner: Runner, row: Row, variants: Variants) -> list[float]:
    """The mean KL divergence of the next token from the clean run's, at the tokens read."""
    model = runner.model
    (reading,) = runner.read([Trial(row.clean, variants, len(model.blocks) - 1, row.read)])
    clean = model.logits(reading.clean).log_softmax(-1)
    shifts = (
        kl_div(model.logits(rows).log_softmax(-1), clean, log_target=True, reduction="batchmean")
        for rows in reading.edited
    )
    return [max(0.0, float(shift)) for shift in shifts]
