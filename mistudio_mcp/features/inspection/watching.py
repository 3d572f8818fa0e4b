"""One pass over one prompt, and what can be read from it. Sites are seen after the edits there."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from mistudio_mcp.engine.edits import Edit, Editor, Variant, dictionary_of
from mistudio_mcp.engine.generation import decode_greedily
from mistudio_mcp.engine.model import Hooks, chained
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import gauge_norms, outlier_norm
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.inspection.request import AskedEdit, from_start
from mistudio_mcp.graph.nodes import Dictionary, Node
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Progress

ROWS_OF_LOGITS = 128


class WatchedPass:
    def __init__(
        self, runner: Runner, tokens: list[int], position: int, sites: Sequence[Site], edits: Variant = ()
    ) -> None:
        """Of an attention pattern, only the row at `position` is kept."""
        self._runner, self._model, self._position = runner, runner.model, position
        self.tokens, self._seen = torch.tensor([tokens], device=runner.model.device), dict[Site, Tensor]()
        self._edits = edits
        watching: Hooks = {site: partial(self._note, site) for site in (*sites, runner.model.last_site)}
        hooks = chained(Editor(runner.coordinates).hooks([edits]), watching)
        if not self._model.run(self.tokens, self._model.last_site, hooks).isfinite().all():
            raise Refusal('The model overflowed. Use smaller edits, or register it with dtype="float32".')

    def _note(self, site: Site, activation: Tensor) -> None:
        self._seen[site] = (
            activation[0, :, self._position].clone() if site.point == "pattern" else activation[0]
        ).float()

    def _features(self, sae: Dictionary) -> Tensor:
        """A transcoder reads the MLP's input, where the edits of its features don't show."""
        encoded = self._runner.saes[sae].activations(self._seen[sae.site])
        own = [edit for edit in self._edits if isinstance(edit.target, Node) and edit.target.is_unit]
        own = [edit for edit in own if dictionary_of(edit.target) == sae and sae.site.mlp_input]
        return self._runner.coordinates.applied(encoded[None], own)[0]

    def probabilities(self, layers: Sequence[int], position: int) -> Tensor:
        """[layers, vocabulary]: of the next token, had the model ended at each."""
        rows = torch.stack([self._seen[Site(layer)][position] for layer in layers])
        return self._model.logits(rows).softmax(-1)[:, : len(self._model.tokenizer)]

    def likeliest(self, layers: Sequence[int], positions: range) -> tuple[Tensor, Tensor]:
        """The probabilities and the tokens, each [layers, positions]."""
        rows = torch.cat([self._seen[Site(layer)][positions] for layer in layers]).split(ROWS_OF_LOGITS)
        found = [self._model.logits(part).softmax(-1)[:, : len(self._model.tokenizer)].max(-1) for part in rows]
        probabilities, tokens = (torch.cat(side).view(len(layers), -1) for side in zip(*found, strict=True))
        return probabilities, tokens

    def pattern(self, head: Node) -> Tensor:
        return self._seen[Site(head.layer, "pattern")][head.index, : self._position + 1]

    def writes_to(self, answer: int, heads: Sequence[Node]) -> Tensor:
        """For each head, how far the answer's log-odds fall when what it adds is taken from the last block's output."""
        written = []
        for head in heads:
            values = self._runner.coordinates.read([head], self._seen[head.site][self._position])[head]
            written.append(self._model.anatomy[head.layer].outlets["z"].written(values[None, None], head.indices)[0])

        def log_odds(rows: Tensor) -> Tensor:
            logits = self._model.logits(rows)
            return logits[:, answer] - logits.index_fill(1, self.tokens.new_tensor([answer]), -torch.inf).logsumexp(1)

        final = self._seen[self._model.last_site][self._position]
        # Each part has its own clean row, since the shape of a batch moves floats.
        parts = (torch.cat([final[None], final - part]) for part in torch.cat(written).split(ROWS_OF_LOGITS))
        return torch.cat([odds[0] - odds[1:] for odds in map(log_odds, parts)])

    def values(self, node: Node) -> Tensor:
        """On each token: a unit's or a neuron's activation, or the norm of what another node adds."""
        activation, coordinates = self._seen[node.site], self._runner.coordinates
        if node.is_unit:
            return self._features(node.sae)[:, list(node.indices)].amax(-1)
        if node.kind == "error" and node.site.mlp_input:  # Else it would hold what the edits of features changed.
            sae = self._runner.saes[node.sae]
            change = self._features(node.sae) - sae.activations(activation)
            activation = activation - sae.decoded(activation, change, slice(None))
        values = coordinates.read([node], activation)[node]
        if node.kind == "neuron":
            return values[:, 0]
        norms: Tensor = coordinates.in_stream(node, activation, values).norm(dim=-1)
        return norms

    def ordinary(self, sae: Dictionary) -> Tensor:
        """Marks the tokens that a capture would count."""
        is_word, norms = ~self._model.is_special(self.tokens[0]), gauge_norms(sae.site, self._seen)
        marked: Tensor = is_word & (norms <= outlier_norm(norms[is_word]))
        return marked

    def strongest(self, sae: Dictionary, n: int) -> tuple[Tensor, Tensor]:
        """The activations and the features, each [tokens, n]."""
        values, features = self._features(sae).topk(min(n, self._runner.saes[sae].n_features))
        return values * self.ordinary(sae)[:, None], features


def edits_for(runner: Runner, edits: Sequence[AskedEdit], clean: WatchedPass) -> tuple[Variant, Variant]:
    """For the prompt, and for each token after it. Without a position, an edit reaches the tokens that ablation and
    steering reach elsewhere."""
    tokens, bos = clean.tokens[0], runner.model.prefix(prepend_bos=True)
    positions, on_prompt, on_new = torch.arange(len(tokens), device=tokens.device), [], []
    after_bos = (positions > 0) | (int(tokens[0]) not in bos)
    for asked in edits:
        node = asked.node
        ablated = clean.ordinary(node.sae) if node.dictionary else positions >= 0
        for operation, value, doses in (("scale", asked.scale, ablated), ("add", asked.strength, after_bos)):
            if value is not None:
                values = torch.full((runner.coordinates.width(node),), float(value), device=tokens.device)
                edit = partial(Edit, node, operation=cast(Any, operation), values=values)
                where = doses if asked.position is None else positions == from_start(asked.position, len(tokens))
                on_prompt.append(edit(where[None]))
                on_new += [edit(torch.ones_like(where[None, :1]))] * (asked.position is None)
    return on_prompt, on_new


def continuation(runner: Runner, tokens: Tensor, edits: tuple[Variant, Variant], most: int, progress: Progress) -> str:
    on_prompt, on_new = (Editor(runner.coordinates).hooks([own]) for own in edits)
    (new,) = decode_greedily(runner.model, tokens, torch.ones_like(tokens), on_prompt, on_new, most, progress)
    return runner.model.text_after(tokens[0].tolist(), new)
