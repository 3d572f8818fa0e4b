"""Steering, under greedy decoding and under fixed text."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import kl_div
from torch.nn.utils.rnn import pad_sequence

from mistudio_mcp.engine.edits import Edit, Editor, Target
from mistudio_mcp.engine.model import Hooks, LanguageModel
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.nodes import Node, features_by_dictionary
from mistudio_mcp.schema import Progress

CACHED_PER_COMPUTED = 8
"""Decoding computes one token a row at a time, so a batch can hold this many times more tokens than a pass."""


@torch.no_grad()
def decode_greedily(
    model: LanguageModel, tokens: Tensor, mask: Tensor, on_prompt: Hooks, on_new: Hooks, most: int, progress: Progress
) -> list[list[int]]:
    """For rows that are padded on the left, the new tokens up to the first stop token."""
    stops, ended = tokens.new_tensor(model.stop_ids), torch.zeros_like(tokens[:, :1], dtype=torch.bool)
    cache, steps = None, []
    for step in range(most):
        logits, cache = model.next_logits(tokens, mask, cache, on_new if step else on_prompt)
        tokens = logits[:, : len(model.tokenizer)].argmax(-1, keepdim=True)
        ended |= torch.isin(tokens, stops)
        steps.append(tokens.masked_fill(ended, -1))
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
        progress(step / most)
        # Asking makes the host wait for an accelerator.
        if (model.device.type == "cpu" or step % 8 == 7) and ended.all():
            break
    return [[token for token in row if token >= 0] for row in torch.cat(steps, dim=1).tolist()]


class Steerer:
    """Adds dial times its strength to each feature or neuron, at every position but a leading BOS."""

    def __init__(self, runner: Runner, strengths: Mapping[Node, float], bos_ids: Sequence[int]) -> None:
        self._runner, self._model, self._bos_ids = runner, runner.model, bos_ids
        # One edit for all features of an SAE or neurons of an MLP, since each token of decoding pays for every edit.
        groups = (sae.cluster("steered", features) for sae, features in features_by_dictionary(strengths).items())
        self._strengths: dict[Target, Tensor] = {
            group: torch.tensor([strengths[group.sae.feature(n)] for n in group.indices], device=self._model.device)
            for group in groups
        }
        for neuron in (node for node in strengths if node.kind == "neuron"):
            zeros = torch.zeros(runner.coordinates.width(neuron.site), device=self._model.device)
            self._strengths.setdefault(neuron.site, zeros)[neuron.index] = strengths[neuron]

    def _hooks(self, doses: Tensor) -> Hooks:
        edits = [Edit(group, doses, "add", strengths) for group, strengths in self._strengths.items()]
        return Editor(self._runner.coordinates).hooks([edits])

    def _padded(self, rows: Sequence[tuple[list[int], float]], side: str) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, mask and doses."""
        doses = [[dial * (ids[0] not in self._bos_ids), *[dial] * (len(ids) - 1)] for ids, dial in rows]
        columns: tuple[Sequence[Sequence[float]], ...] = (
            [ids for ids, _ in rows],
            [[1] * len(ids) for ids, _ in rows],
            doses,
        )
        tokens, mask, dosed = (
            pad_sequence([torch.tensor(row, dtype=dtype) for row in column], True, 0, side).to(self._model.device)
            for column, dtype in zip(columns, (torch.long, torch.long, torch.float32), strict=True)
        )
        return tokens, mask, dosed

    @torch.no_grad()
    def generate(self, rows: Sequence[tuple[list[int], float]], max_tokens: int, progress: Progress) -> list[list[int]]:
        """For each prompt and dial, the new tokens up to the first stop token."""
        outputs: dict[int, list[int]] = {}

        def run(indices: list[int]) -> dict[int, list[int]]:
            def report(fraction: float) -> None:
                progress((len(outputs) + fraction * len(indices)) / len(rows))

            return dict(zip(indices, self._decode([rows[n] for n in indices], max_tokens, report), strict=True))

        sizes = [1 + (len(ids) + max_tokens) // CACHED_PER_COMPUTED for ids, _ in rows]
        for part in self._runner.in_batches(sizes, run):
            outputs |= part
        return [outputs[index] for index in range(len(rows))]

    def _decode(self, rows: Sequence[tuple[list[int], float]], max_tokens: int, progress: Progress) -> list[list[int]]:
        tokens, mask, doses = self._padded(rows, "left")
        dials = doses.new_tensor([[dial] for _, dial in rows])
        return decode_greedily(self._model, tokens, mask, self._hooks(doses), self._hooks(dials), max_tokens, progress)

    @torch.no_grad()
    def drift_meter(self, texts: Sequence[tuple[list[int], int]]) -> Callable[[float], float]:
        """Gives for a dial the mean KL divergence, in nats, of the steered next token from the unsteered one.
        Each text is its tokens and the first position that is read."""
        tokens, mask, doses = self._padded([(ids, 1.0) for ids, _ in texts], "right")
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        read = (mask > 0) & (positions >= tokens.new_tensor([[first] for _, first in texts]))
        cells = read.nonzero(as_tuple=True)

        @torch.no_grad()
        def log_probabilities(dial: float) -> Tensor:
            output = self._model.run(tokens, len(self._model.blocks) - 1, self._hooks(dial * doses))
            return self._model.logits(output[cells]).log_softmax(-1)

        clean = log_probabilities(0)

        def drift(dial: float) -> float:
            divergence = kl_div(log_probabilities(dial), clean, log_target=True, reduction="batchmean")
            if not divergence.isfinite():
                raise Refusal(f'The model overflows at dial {dial:g}. Lower the strengths, or use dtype="float32".')
            return max(0.0, float(divergence))

        return drift
