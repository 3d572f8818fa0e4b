"""Running windows through the model and the SAEs, and turning the result into a shard."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.capture.quality import add_sums
from mistudio_mcp.engine.prompts import Batch, Prompts
from mistudio_mcp.engine.runner import Runner, Values
from mistudio_mcp.engine.sae import gauge_norms
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Json, Progress
from mistudio_mcp.store.events import COUNTED, OUTLIER, SPECIAL, Columns, Shard, Windows
from mistudio_mcp.store.records import CapturedSae

_COLUMN_TYPES = {"status": np.int8, "layer": np.int16, "head": np.int16}


class Recorder:
    def __init__(self, runner: Runner, layers: Sequence[CapturedSae], attention: Json | None, windows: Windows) -> None:
        self._runner, self._layers, self._attention, self._windows = runner, layers, attention, windows
        patterns = [Site(layer, "pattern") for layer in (attention["layers"] if attention else [])]
        self._sites = [*(site for captured in layers for site in (captured.site, *captured.site.gauges)), *patterns]

    def record(self, chosen: Sequence[int], progress: Progress) -> Shard:
        def record_batch(batch: Batch, values: Values) -> Shard:
            return self._record_batch(batch, values, [chosen[index] for index in batch.indices])

        parts: list[Shard] = []
        prompts = Prompts([self._windows.tokens(window) for window in chosen], max(s.layer for s in self._sites))
        for part in self._runner.scan(prompts, self._sites, record_batch):
            parts.append(part)
            progress(sum(len(done.tokens["window"]) for done in parts) / sum(prompts.lengths))
        return Shard(
            tokens=self._merge([part.tokens for part in parts]),
            events={name: self._merge([part.events[name] for part in parts]) for name in parts[0].events},
            attention=self._merge([p.attention for p in parts if p.attention]) if self._attention else None,
            sums={name: add_sums([part.sums[name] for part in parts]) for name in parts[0].events},
        )

    def _merge(self, parts: Sequence[Columns]) -> Columns:
        """Puts length-sorted batches back in the order of the text."""
        merged = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(self._windows.indices(merged), kind="stable")
        columns = {name: column[order] for name, column in merged.items()}
        return {"document": self._windows.document[columns["window"]], **columns}

    def _record_batch(self, batch: Batch, values: Values, windows: list[int]) -> Shard:
        row, position = batch.unpadded().nonzero(as_tuple=True)
        window_of_row = row.new_tensor(windows)
        window, token_id = window_of_row[row], batch.tokens[row, position]
        status = self._status(token_id, [gauge_norms(at.site, values)[row, position] for at in self._layers])
        counted = status == COUNTED
        tokens = {"window": window, "position": position, "token_id": token_id, "status": status}
        events, sums = {}, {}
        for captured in self._layers:
            sae, residual = self._runner.saes[captured.dictionary], values[captured.site][row, position]
            encoding = sae.encode(residual)
            error_norm = tokens[f"error_norm_{captured.stored_as}"] = encoding.error.norm(dim=-1)
            active = counted[encoding.token]
            fired = (active & (encoding.value > captured.threshold)).nonzero()[:, 0]
            at = encoding.token[fired]
            events[captured.stored_as] = _on_host(
                window=window[at], position=position[at], feature=encoding.feature[fired], value=encoding.value[fired]
            )
            totals = torch.stack(
                [
                    counted.sum(),
                    active.sum(),
                    (error_norm.square() * counted).sum(),
                    (sae.scale(residual) * counted).sum(),
                ]
            )
            # In float64, since the variance is a small difference of these when the mean is large. MPS lacks it.
            seen = (sae.target(residual) * counted[:, None]).to("cpu" if residual.is_mps else residual.device).double()
            n_tokens, n_active, squared_error, scale, squared_norm, *total = torch.cat(
                [totals.to(seen.device), seen.flatten().dot(seen.flatten())[None], seen.sum(0)]
            ).tolist()
            sums[captured.stored_as] = {
                "tokens": round(n_tokens),
                "events": len(fired),
                "active": round(n_active),
                "residual": total,
                "squared_norm": squared_norm,
                "squared_error": squared_error,
                "scale": scale,
            }
        counted_grid = torch.zeros_like(batch.tokens, dtype=torch.bool).index_put((row, position), counted)
        attention = _attended(values, window_of_row, counted_grid, self._attention) if self._attention else None
        return Shard(_on_host(**tokens), events, attention, sums)

    def _status(self, token_id: Tensor, by_layer: Sequence[Tensor]) -> Tensor:
        status = torch.full_like(token_id, COUNTED)
        for captured, norms in zip(self._layers, by_layer, strict=True):
            if not norms.isfinite().all():
                raise Refusal(f'The model overflowed at layer {captured.layer}. Register it with dtype="float32".')
            status[norms > captured.outlier_norm] = OUTLIER
        return status.masked_fill(self._runner.model.is_special(token_id), SPECIAL)


def _attended(values: Values, window_of_row: Tensor, counted: Tensor, choice: Json) -> Columns:
    """Each head's strongest earlier keys. The diagonal and the BOS sink would crowd the rest out."""
    eligible = (counted[:, :, None] & counted[:, None, :]).tril(-1)[:, None]
    heads = window_of_row.new_tensor(choice["heads"])
    parts = []
    for layer in choice["layers"]:
        pattern = values[Site(layer, "pattern")][:, heads].mul_(eligible)
        row, head, query = (pattern.amax(-1) > choice["min_weight"]).nonzero(as_tuple=True)
        weights, keys = pattern[row, head, query].topk(min(choice["top_k"], pattern.shape[-1]))
        at, rank = (weights > choice["min_weight"]).nonzero(as_tuple=True)
        row, head, query = row[at], head[at], query[at]
        parts.append(
            _on_host(
                window=window_of_row[row],
                position=query,
                layer=torch.full_like(head, layer),
                head=heads[head],
                key_position=keys[at, rank],
                weight=weights[at, rank].float(),
            )
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _on_host(**columns: Tensor) -> Columns:
    return {
        name: column.cpu()
        .numpy()
        .astype(np.float32 if column.is_floating_point() else _COLUMN_TYPES.get(name, np.int32))
        for name, column in columns.items()
    }
