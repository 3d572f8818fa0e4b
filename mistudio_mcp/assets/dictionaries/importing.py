"""Registering published dictionaries. What a configuration rules out is refused before the weights are fetched."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sae_lens import SAE
from sae_lens.loading.pretrained_sae_loaders import handle_config_defaulting, load_sae_config_from_huggingface

from mistudio_mcp.assets.dictionaries.hooks import hook_of
from mistudio_mcp.assets.dictionaries.layouts import Outline, sae_lens_outline
from mistudio_mcp.assets.dictionaries.placing import Placer
from mistudio_mcp.assets.dictionaries.published import SET_LOADER, entry_of, releases, same_model_name
from mistudio_mcp.assets.dictionaries.schemas import RegisteredSae, RegisterSae, SaeSummary
from mistudio_mcp.assets.dictionaries.sources import (
    SaeSource,
    check_outline,
    fetch_outlines,
    fetch_weights,
    find_source,
)
from mistudio_mcp.assets.dictionaries.storing import stage
from mistudio_mcp.assets.dictionaries.weights import load_weights, reading, require_tested
from mistudio_mcp.assets.hub import hub_access
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, recorded
from mistudio_mcp.store.files import stamp
from mistudio_mcp.store.records import ModelRecord, SaeRecord

_READ_HERE = ("gemma_3", "dictionary_learning_1", SET_LOADER)
"""sae-lens's loaders of these need the network even for cached files, mistake the site, or take one layer at a time."""


def register(job: Job, arguments: RegisterSae) -> RegisteredSae:
    model = job.catalog.get(ModelRecord, arguments.model_id)
    source, placer = find_source(job.workspace, arguments, model), Placer(job, model)
    job.progress(0.02, "Reading the configuration.")
    outlines, load = _open(source, arguments.hook_name, model)
    for outline in outlines:
        check_outline(outline, model)
    sites = [placer.sites(outline) for outline in outlines]
    staged, notes = list[SaeRecord](), list[str | None]()
    for number, outline in enumerate(outlines):
        job.progress(0.1 + 0.85 * number / len(outlines), f"Loading {outline.member or 'the SAE'}.")
        source_files = stamp(source.files([outline]))
        with reading(source.source):
            sae = load(outline)
        if sae is None:
            notes.append(f"The set has no {outline.member}.")
            continue
        placement, metadata = placer.place(sae, sites[number], arguments.centered), sae.cfg.metadata
        metadata.hook_name = outline.hooks[0] if outline.sae_lens else hook_of(placement.site)
        name = source.name_of(outline)
        staged.append(stage(job, sae, placer, placement, recorded(arguments), source.source, name))
        staged[-1].source_files = source_files
        notes += [placement.note, _other_model(metadata.to_dict(), model)]
    if not staged:
        raise Refusal(f"{source.source} has no SAE at {source.name or 'its top level'}: its weights are not there.")

    job.seal()
    replaces = []
    for record in staged:
        for known in job.catalog.find(SaeRecord, model_id=model.id, source=record.source, sae_name=record.sae_name):
            if known.id != record.id:
                replaces.append(known.id)
                job.catalog.put(known.model_copy(update={"replaced_by": record.id}))
        job.keep(record)
    return RegisteredSae(
        **SaeSummary.fields_of(staged[0]),
        saes=[SaeSummary(**SaeSummary.fields_of(record)) for record in staged] if len(outlines) > 1 else None,
        replaces=replaces,
        notes=list(dict.fromkeys(filter(None, notes))),
        next="start_circuit_capture, once there is a dataset and, for edges, a dictionary at another site.",
    )


def _open(source: SaeSource, hook_name: str | None, model: ModelRecord) -> tuple[list[Outline], Callable[..., Any]]:
    """The outlines, and what loads each. That gives None where the weights are missing."""
    if source.is_release and releases()[source.source].get("conversion_func") not in _READ_HERE:
        with reading(source.source), hub_access(source.source):
            config = load_sae_config_from_huggingface(source.source, str(source.name))
        require_tested(config, is_folded_on_loading="norm_scaling_factor" in entry_of(source.source, source.name))
        return [sae_lens_outline(config, "", hook_name)], lambda _: _load_release(source)
    root, outlines = (None, source.outlines) if source.outlines else fetch_outlines(source, hook_name, model)
    if outlines[0].sae_lens:
        with reading(source.source):
            require_tested(handle_config_defaulting(outlines[0].sae_lens))
    return outlines, partial(_load_file, source, root)


def _load_release(source: SaeSource) -> Any:
    with hub_access(source.source):
        return SAE.from_pretrained(source.source, str(source.name))


def _load_file(source: SaeSource, root: Path | None, outline: Outline) -> Any:
    path = fetch_weights(source, root, outline)
    return load_weights(path, outline) if path.is_file() else None


def _other_model(metadata: Json, model: ModelRecord) -> str | None:
    options = metadata.get("model_from_pretrained_kwargs") or {}
    step = options.get("checkpoint_value")
    stated = options.get("revision") or ("main" if step is None else f"step{step}")
    own = model.arguments.get("revision") or "main"
    name = metadata.get("model_name")
    if name and not same_model_name(name, model.source):
        trained_on, used = name, model.source
    elif name and stated not in (own, model.revision) and own != model.revision:
        trained_on, used = f"{name} at {stated}", f"at {own}"
    else:
        return None
    return (
        f"It says that it was trained on {trained_on}, and model {model.id} is {used}. Unless those are the same "
        "weights its features may mean something else here: check variance_explained in a capture's estimate."
    )
