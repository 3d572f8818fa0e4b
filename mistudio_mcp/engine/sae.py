"""The adapter of an SAE or a transcoder. It alone knows about normalisation and centring: callers deal in the raw
activation at its site, which for a transcoder is the MLP's input and output side by side."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from sae_lens import SAE
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, normalize, pad

from mistudio_mcp.engine.products import fast_products
from mistudio_mcp.graph.sites import MlpInput, Site

TRANSCODERS = tuple(f"{kind}{skip}transcoder" for kind in ("", "jumprelu_", "topk_") for skip in ("", "skip_"))
ARCHITECTURES = ("standard", "gated", "jumprelu", "topk", *TRANSCODERS)
NORMALIZATIONS = ("none", "layer_norm", "constant_norm_rescale")
TOP_GROUP = 16
ENCODED_TOGETHER = 2048
OUTLIER_FACTOR = 5.0


def outlier_norm(norms: Tensor) -> float:
    """From a site's norms on tokens that are not special. No SAE models a token above this."""
    return OUTLIER_FACTOR * float(norms.median())


def gauge_norms(site: Site, values: Mapping[Any, Tensor]) -> Tensor:
    """Per token, the norm by which it is an outlier at that site. `values` has the site's gauges."""
    return torch.stack([values[gauge].norm(dim=-1) for gauge in site.gauges]).amax(0)


@dataclass(frozen=True)
class Encoding:
    """The non-zero activations of some tokens, by token and then by feature, and what they leave out."""

    token: Tensor
    feature: Tensor
    value: Tensor
    error: Tensor


@contextmanager
def without_loading_advice() -> Iterator[None]:
    """sae-lens warns that such an SAE needs a processed model. The adapter centres the input instead."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"\s*This SAE has non-empty model_from_pretrained_kwargs")
        yield


def _centered(values: Tensor, is_wanted: bool) -> Tensor:
    return values - values.mean(-1, keepdim=True) if is_wanted else values


def top_indices(scores: Tensor, k: int) -> Tensor:
    """The top k lie in the k groups with the highest maxima, and on a CPU maxima cost far less than selection."""
    n_groups, rest = divmod(scores.shape[1], TOP_GROUP)
    if rest or n_groups < 4 * k or not scores.is_cpu:
        return scores.topk(k, sorted=False).indices
    groups = scores.view(-1, TOP_GROUP, n_groups).amax(1).topk(k, sorted=False).indices
    candidates = (groups[:, :, None] + n_groups * torch.arange(TOP_GROUP)).flatten(1)
    return candidates.gather(1, scores.gather(1, candidates).topk(k, sorted=False).indices)


class SaeAdapter:
    """Takes activations of shape [..., width] and computes in float32."""

    def __init__(self, sae: Any, centered: bool, mlp_input: MlpInput | None = None) -> None:
        self.sae = sae.eval().requires_grad_(False)
        sae.turn_off_forward_pass_hook_z_reshaping()
        self.centered, self.mlp_input = centered, mlp_input
        self._centers_input = centered and mlp_input in (None, "stream")
        self._first_written: int = sae.cfg.d_in if mlp_input else 0
        self.n_features: int = sae.cfg.d_sae
        self._normalization: str = sae.cfg.normalize_activations
        self._is_topk: bool = sae.cfg.architecture().startswith("topk")
        self._rescaled = bool(getattr(sae.cfg, "rescale_acts_by_decoder_norm", False))
        self.decoder: Tensor = sae.W_dec / sae.get_W_dec_norm()[:, None] if self._rescaled else sae.W_dec.data
        """What one unit of each feature adds to the SAE's output, before normalisation is undone."""

    @classmethod
    def load(cls, folder: Path, centered: bool, device: torch.device, mlp_input: MlpInput | None = None) -> Self:
        with without_loading_advice():
            return cls(SAE.load_from_disk(folder, device=str(device), dtype="float32"), centered, mlp_input)

    def view(self, residual: Tensor) -> Tensor:
        """Its input, as it saw that in training."""
        return _centered(residual[..., : self.sae.cfg.d_in].float(), self._centers_input)

    def target(self, residual: Tensor) -> Tensor:
        """What it was trained to give."""
        return _centered(self.written_part(residual).float(), self.centered)

    def written_part(self, values: Tensor) -> Tensor:
        return values[..., self._first_written :]

    def as_change(self, written: Tensor) -> Tensor:
        """Of the activation at its site."""
        return pad(written, (self._first_written, 0)) if self._first_written else written

    def activations(self, residual: Tensor) -> Tensor:
        with fast_products(residual.device):
            activations: Tensor = self.sae.encode(self.view(residual))
        return activations

    def activations_of(self, residual: Tensor, features: Tensor) -> Tensor:
        """Of other features for each token: [tokens, width] and [tokens, n] give [tokens, n]."""
        return torch.cat(
            list(map(self._activations_of, residual.split(ENCODED_TOGETHER), features.split(ENCODED_TOGETHER)))
        )

    def _activations_of(self, residual: Tensor, features: Tensor) -> Tensor:
        if not self._is_topk:
            return self.activations(residual).gather(1, features)
        scores = self._scores(residual)
        is_top = (features[:, :, None] == top_indices(scores, self.sae.cfg.k)[:, None]).any(-1)
        return scores.gather(1, features).relu() * is_top

    def scale(self, residual: Tensor) -> Tensor:
        """Per token, the factor that takes the decoder's output back to model units."""
        if self._normalization == "none":
            return residual.new_ones(residual.shape[:-1], dtype=torch.float32)
        seen = self.view(residual)
        if self._normalization == "layer_norm":
            return seen.std(-1)
        norm: Tensor = seen.norm(dim=-1)
        return torch.where(norm == 0, 1.0, norm / seen.shape[-1] ** 0.5)

    def contribution(self, residual: Tensor, features: Tensor, counts: Tensor, keep: Tensor | float = 0) -> Tensor:
        """What each token's own features add to the residual in model units, beyond the activations in `keep`.
        They are [tokens, n], and padding has `counts` of 0."""
        weights = (self.activations_of(residual, features) - keep) * counts * self.scale(residual)[:, None]
        return self.as_change(embedding_bag(features, self.decoder, mode="sum", per_sample_weights=weights))

    def decoded(self, residual: Tensor, activations: Tensor, features: slice | Tensor) -> Tensor:
        """What those features add to the residual at these activations."""
        with fast_products(residual.device) if isinstance(features, slice) else nullcontext():
            return self.as_change(activations @ self.decoder[features] * self.scale(residual)[..., None])

    def pulled_back(self, residual: Tensor, gradient: Tensor, features: slice | Tensor) -> Tensor:
        """From a gradient at the residual to one at those features' activations."""
        with fast_products(residual.device):
            return self.written_part(gradient) @ self.decoder[features].T * self.scale(residual)[..., None]

    def directions(self, features: Sequence[int] | Tensor) -> Tensor:
        return self.as_change(normalize(self.decoder[torch.as_tensor(features, dtype=torch.long)], dim=-1))

    def encode(self, residual: Tensor) -> Encoding:
        """For activations of shape [tokens, width]. Decodes from the active features alone."""
        token, feature, value = self._active(residual)
        offsets = torch.searchsorted(token.contiguous(), torch.arange(len(residual), device=token.device))
        decoded = embedding_bag(feature, self.decoder, offsets, mode="sum", per_sample_weights=value)
        if hasattr(self.sae, "W_skip"):
            with fast_products(residual.device):
                decoded = decoded + linear(self.view(residual), self.sae.W_skip, None)
        seen = self.target(residual)
        error = seen - (decoded + self.sae.b_dec) * self.scale(residual)[:, None]
        if self._normalization == "layer_norm":
            error = error - seen.mean(-1, keepdim=True)
        return Encoding(token, feature, value, error)

    def error(self, residual: Tensor) -> Tensor:
        return self.encode(residual.flatten(0, -2)).error.view(*residual.shape[:-1], -1)

    def _active(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self._is_topk:
            activations = self.activations(residual)
            token, feature = activations.nonzero(as_tuple=True)
            return token, feature, activations[token, feature]
        scores = self._scores(residual)
        features = top_indices(scores, self.sae.cfg.k).sort().values
        values = scores.gather(1, features)
        token, slot = (values > 0).nonzero(as_tuple=True)
        return token, features[token, slot], values[token, slot]

    def _scores(self, residual: Tensor) -> Tensor:
        """Before a TopK. sae-lens would scatter the k values into a dense array, only for them to be sought again."""
        with fast_products(residual.device):
            scores = linear(self.sae.process_sae_in(self.view(residual)), self.sae.W_enc.T, self.sae.b_enc)
        return scores.mul_(self.sae.get_W_dec_norm()) if self._rescaled else scores

    def encoder(self) -> Tensor:
        """Per feature, the slope of its activation while it is active, for a scale of 1."""
        slopes: Tensor = self.sae.W_enc.T
        if self.sae.cfg.architecture() == "gated":
            slopes = slopes * self.sae.r_mag.exp()[:, None]
        if self._rescaled:
            slopes = slopes * self.sae.get_W_dec_norm()[:, None]
        if self._centers_input or self._normalization == "layer_norm":
            slopes = slopes - slopes.mean(-1, keepdim=True)
        return slopes
