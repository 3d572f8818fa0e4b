"""Where in a model a dictionary belongs, and whether its input is centred. What its files leave open is measured."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mistudio_mcp.assets.dictionaries.hooks import hook_of, is_attention_module, require_width, site_named
from mistudio_mcp.assets.dictionaries.layouts import Outline
from mistudio_mcp.assets.models.registration import load_model
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import Point, Site
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.store.records import ModelRecord

PASSAGE = (
    "The council met on Tuesday to discuss the new bridge, which had cost $4.2 million more than planned. "
    '"We did not expect the river to rise," said the engineer, and she showed them a map of the valley. '
    "Prices have fallen since 2019, although most shops in the old town are still closed. To install the program, "
    "open a terminal and type the name of the package. Cells divide when they have copied their DNA. "
    "I think my brother would love this game, but he never has time to play it."
)
RANDOM_TOKENS = 32
"""They follow the passage, for a vocabulary that lacks its words."""
GAIN_OF_CENTRING, GAIN_OF_ANOTHER_SITE = 0.002, 0.1
"""By which share of the variance another reading must beat the likeliest."""

_PLAIN: dict[Point, Point] = {"raw_z": "z", "raw_mlp_out": "mlp_out"}


@dataclass(frozen=True)
class Placement:
    site: Site
    centered: bool
    note: str | None = None


class Placer:
    """Loads the model only if it is needed, which for most SAEs on the residual stream it is not."""

    def __init__(self, job: Job, record: ModelRecord) -> None:
        self._job, self.record = job, record

    @cached_property
    def model(self) -> LanguageModel:
        model = load_model(self._job, self.record)
        if model.has_parallel_blocks != self.record.has_parallel_blocks:  # Version 1 of the record does not say.
            self._job.catalog.put(self.record.model_copy(update={"has_parallel_blocks": model.has_parallel_blocks}))
        return model

    def sites(self, outline: Outline) -> list[Site]:
        """Those that it may be for, the likeliest first."""
        others = [hook for hook in outline.hooks[1:] if not is_attention_module(hook) or self._adds_as_is(hook)]
        sites = [self._settled(hook, outline) for hook in (outline.hooks[0], *others)]
        folds_norms = (outline.metadata.get("model_from_pretrained_kwargs") or {}).get("fold_ln")
        if sites[0].mlp_input == "gained" and folds_norms:
            return [replace(sites[0], mlp_input="normalized")]
        if sites[0].mlp_input == "normalized" and self.record.has_layer_norm and not folds_norms:
            # transformer-lens has had this hook on either side of a layer norm's gain.
            sites.append(replace(sites[0], mlp_input="gained"))
        return sites

    def _adds_as_is(self, hook: str) -> bool:
        return self.model.anatomy[site_named(hook).layer].adds_attention_as_is

    def _settled(self, hook: str, outline: Outline) -> Site:
        site = site_named(hook, outline.output_hook)
        if site.point in ("resid_pre", "resid_post"):
            return site
        if is_attention_module(hook) and not self._adds_as_is(hook):
            raise Refusal(
                f"In {self.model.architecture} the output of {hook} is rescaled before it joins the stream, and an SAE "
                "on it is not supported. Register one on hook_z or hook_attn_out, or call train_sae."
            )
        if not self.model.anatomy[site.layer].has(site.point):
            site = replace(site, point=_PLAIN.get(site.point, site.point))
        self.model.block_with(site)
        if outline.width:
            require_width(outline.width, self._width(site), self.record)
        return site

    def _width(self, site: Site) -> int:
        return self.model.width_at(site) if site.point in ("z", "raw_z") else self.record.d_model

    def place(self, sae: Any, sites: list[Site], centered: bool | None) -> Placement:
        for width in sae.W_enc.shape[0], sae.W_dec.shape[1]:
            require_width(width, self._width(sites[0]), self.record)
        options = sae.cfg.metadata.model_from_pretrained_kwargs or {}
        if sites[0].point == "z" and options.get("fold_value_biases"):
            self._restore_value_biases(sae, sites[0], through_norm=options.get("fold_ln", True))
        centrings = self._centrings(sae, sites[0]) if centered is None else [centered]
        readings = [Placement(site, centring) for site in sites for centring in centrings]
        if len(readings) == 1:
            return readings[0]
        errors = [self._unexplained(sae, reading) for reading in readings]
        margins = [GAIN_OF_CENTRING * own.centered + GAIN_OF_ANOTHER_SITE * (own.site != sites[0]) for own in readings]
        best = int(np.argmin(np.add(errors, margins)))
        figures = "; ".join(
            f"{hook_of(own.site)}{', centred' * own.centered}: {1 - error:.0%}"
            for own, error in zip(readings, errors, strict=True)
        )
        argument = "`centered`" if len(sites) == 1 else "`hook_name`"
        note = f"Its files leave {argument} open, so the variance explained on a short sample decided ({figures})."
        return replace(readings[best], note=note)

    def _centrings(self, sae: Any, site: Site) -> list[bool]:
        """transformer-lens centres only a model with layer norms. Before version 6, sae-lens need not say."""
        if not self.record.has_layer_norm or site.point in ("z", "raw_z"):
            return [False]
        metadata = sae.cfg.metadata
        stated = (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")
        is_old = int((metadata.sae_lens_training_version or "0").partition(".")[0]) < 6
        return [False, True] if stated is None and is_old else [bool(stated)]

    @torch.no_grad()
    def _restore_value_biases(self, sae: Any, site: Site, through_norm: bool) -> None:
        """It was trained on a model whose value biases had been moved out of `z`."""
        offset = self.model.anatomy[site.layer].value_biases(through_norm).cpu()
        sae.b_dec += offset
        if not sae.cfg.apply_b_dec_to_input:
            sae.b_enc -= offset @ sae.W_enc
        sae.cfg.metadata.model_from_pretrained_kwargs["fold_value_biases"] = False  # As the stored copy now is.

    def _unexplained(self, sae: Any, reading: Placement) -> float:
        """As a share of the variance at the site. The first token is an outlier in most models."""
        model, site = self.model, reading.site
        random = np.random.default_rng(0).integers(len(model.tokenizer), size=RANDOM_TOKENS).tolist()
        text = model.tokenize([PASSAGE])[0][: model.context_size // 2]
        tokens = [*model.prefix(prepend_bos=True), *text, *random][: model.context_size]
        runner = Runner(model)
        (values,) = runner.scan(Prompts([tokens], site), [site], runner.ordinary_rows)
        rows, adapter = values[site][1:].float().cpu(), SaeAdapter(sae, reading.centered, site.mlp_input)
        written = adapter.written_part(rows)
        variance = float((written - written.mean(0)).square().sum())
        return float(adapter.error(rows).square().sum()) / variance if variance else 1.0
