"""Running windows through the model and the SAEs, and turning the result into a shard."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.capture.quality import add_sums
from mistudio_mcp.engine.runner import Batch, Runner
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json
from mistudio_mcp.store.events import COUNTED, OUTLIER, SPECIAL, Columns, Shard, Windows
from mistudio_mcp.store.records import CapturedLayer

_COLUMN_TYPES = {"status": np.int8, "layer": np.int16, "head": np.int16}


class Recorder:
    def __init__(
        self,
        runner: Runner,
        saes: Mapping[int, SaeAdapter],
        layers: Sequence[CapturedLayer],
        attention: Json | None,
        windows: Windows,
    ) -> None:
        self._runner = runner
        self._saes = saes
        self._layers = layers
        self._attention = attention
        self._windows = windows

    def record(self, chosen: Sequence[int], progress: Callable[[float], None]) -> Shard:
        parts: list[Shard] = []
        sequences = [self._windows.tokens(window) for window in chosen]
        done, total = 0, sum(map(len, sequences))
        for part in self._runner.scan(
            sequences,
            [captured.layer for captured in self._layers],
            lambda batch: self._record_batch(batch, [chosen[index] for index in batch.indices]),
            self._attention["layers"] if self._attention else (),
        ):
            parts.append(part)
            done += len(part.tokens["window"])
            progress(done / total)
        layers = parts[0].events
        return Shard(
            tokens=self._merge([part.tokens for part in parts]),
            events={layer: self._merge([part.events[layer] for part in parts]) for layer in layers},
            attention=self._merge([p.attention for p in parts if p.attention]) if self._attention else None,
            sums={str(layer): add_sums([part.sums[str(layer)] for part in parts]) for layer in layers},
        )

    def _merge(self, parts: Sequence[Columns]) -> Columns:
        """Puts length-sorted batches back in the order of the text."""
        merged = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(self._windows.indices(merged), kind="stable")
        columns = {name: column[order] for name, column in merged.items()}
        return {"document": self._windows.document[columns["window"]], **columns}

    def _record_batch(self, batch: Batch, windows: list[int]) -> Shard:
        row, position = batch.unpadded().nonzero(as_tuple=True)
        window_of_row = row.new_tensor(windows)
        window, token_id = window_of_row[row], batch.tokens[row, position]
        residuals = {layer: residual[row, position].float() for layer, residual in batch.residuals.items()}
        status = self._status(token_id, residuals)
        counted = status == COUNTED
        tokens = {"window": window, "position": position, "token_id": token_id, "status": status}
        events, sums = {}, {}
        for captured in self._layers:
            sae, residual = self._saes[captured.layer], residuals[captured.layer]
            encoding = sae.encode(residual)
            error_norm = tokens[f"error_norm_{captured.layer}"] = encoding.error.norm(dim=-1)
            active = counted[encoding.token]
            fired = (active & (encoding.value > captured.threshold)).nonzero()[:, 0]
            at = encoding.token[fired]
            events[captured.layer] = _on_host(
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
            seen = (sae.view(residual) * counted[:, None]).to("cpu" if residual.is_mps else residual.device).double()
            n_tokens, n_active, squared_error, scale, squared_norm, *total = torch.cat(
                [totals.to(seen.device), seen.flatten().dot(seen.flatten())[None], seen.sum(0)]
            ).tolist()
            sums[str(captured.layer)] = {
                "tokens": round(n_tokens),
                "events": len(fired),
                "active": round(n_active),
                "residual": total,
                "squared_norm": squared_norm,
                "squared_error": squared_error,
                "scale": scale,
            }
        counted_grid = torch.zeros_like(batch.tokens, dtype=torch.bool).index_put((row, position), counted)
        attention = _attended(batch, window_of_row, counted_grid, self._attention) if self._attention else None
        return Shard(_on_host(**tokens), events, attention, sums)

    def _status(self, token_id: Tensor, residuals: Mapping[int, Tensor]) -> Tensor:
        status = torch.full_like(token_id, COUNTED)
        for captured in self._layers:
            norms = residuals[captured.layer].norm(dim=-1)
            if not norms.isfinite().all():
                raise Refusal(f'The model overflowed at layer {captured.layer}. Register it with dtype="float32".')
            status[norms > captured.outlier_norm] = OUTLIER
        return status.masked_fill(self._runner.model.is_special(token_id), SPECIAL)


def _attended(batch: Batch, window_of_row: Tensor, counted: Tensor, choice: Json) -> Columns:
    """Each head's strongest earlier keys. The diagonal and the BOS sink would crowd the rest out."""
    eligible = (counted[:, :, None] & counted[:, None, :]).tril(-1)[:, None]
    heads = window_of_row.new_tensor(choice["heads"])
    parts = []
    for layer in choice["layers"]:
        if layer not in batch.attention:
            raise Refusal(f"Block {layer} gives no attention pattern. Leave it out of attention_capture.")
        pattern = batch.attention[layer][:, heads].mul_(eligible)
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
