"""One score an example for a set of components."""

from collections.abc import Sequence
from os.path import commonprefix

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mistudio_mcp.engine.readout import Question
from mistudio_mcp.engine.runner import Values
from mistudio_mcp.genetics.lab import Lab
from mistudio_mcp.graph.placed import PlacedNode
from mistudio_mcp.schema import Array


class Exposure:
    """For features alone, their summed activation. Otherwise the parts' output along the answer direction, at their
    own positions or else where the answer is decided."""

    def __init__(self, lab: Lab, parts: Sequence[PlacedNode]) -> None:
        self._lab, self._parts = lab, parts
        self.nodes = [part.node for part in parts]
        lab.own.record([*self.nodes, *(node.site for node in self.nodes)])
        self._by_activation = all(part.node.kind == "feature" for part in parts)
        self.description = (
            "the members' summed activation"
            if self._by_activation
            else "the members' output along the answer direction"
        )
        if not self._by_activation:
            steps, directions = zip(*(_decision(lab, question) for question in lab.own.scorer.questions), strict=True)
            self._direction = torch.stack(directions)
            decided_at = lab.own.prompt - 1 + lab.by_row(np.array(steps))[:, 0]
            self._decided = lab.own.positions == decided_at[:, None]

    @property
    def clean(self) -> Array:
        return self.of({node: self._lab.own[node] for node in self.nodes})

    def of(self, values: Values) -> Array:
        scores = [self._score(part, values[part.node]) for part in self._parts]
        return torch.stack(scores).sum(0).cpu().numpy().astype(np.float64)

    def _score(self, part: PlacedNode, values: Tensor) -> Tensor:
        lab, rows = self._lab, self._lab.own.first_rows
        where = lab.where(part)
        if self._by_activation:
            return (values[..., 0] * where)[rows].sum(1)
        written = lab.runner.coordinates.in_stream(part.node, lab.own[part.node.site], values)
        output = (written * (where & self._decided if part.position is None else where)[..., None])[rows].sum(1)
        return (output * self._direction).sum(1)


def _decision(lab: Lab, question: Question) -> tuple[int, Tensor]:
    """The first step at which answers and distractors part, and the unit vector from the latter to the former."""
    step = len(commonprefix([*question.answers, *question.distractors])) if question.distractors else 0
    answers, distractors = (
        lab.model.unembedding([tokens[step] for tokens in side]).float()
        for side in (question.answers, question.distractors)
    )
    return step, normalize(answers.mean(0) - (distractors.mean(0) if len(distractors) else 0), dim=0)
