"""Finding the dictionaries that a source names, and checking what can be checked without their weights."""

from dataclasses import dataclass, field, replace
from glob import escape
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlsplit

from mistudio_mcp.assets.dictionaries.hooks import require_layer, require_width, site_named
from mistudio_mcp.assets.dictionaries.layouts import (
    CONFIGURATIONS,
    QWEN_SCOPE_FILE,
    SET_MEMBER,
    Location,
    Outline,
    outlines_at,
    transcoder_set,
)
from mistudio_mcp.assets.dictionaries.published import SET_LOADER, as_release, entry_of, releases, why_refused
from mistudio_mcp.assets.dictionaries.schemas import RegisterSae
from mistudio_mcp.assets.hub import download
from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.records import ModelRecord
from mistudio_mcp.store.workspace import Workspace


@dataclass(frozen=True)
class SaeSource:
    source: str
    """A release, a hub repository or the dictionary's own folder."""
    name: str | None
    outlines: list[Outline] = field(default_factory=list)
    """Empty unless the source is a folder."""

    @property
    def repository(self) -> str:
        return str(releases()[self.source]["repo_id"]) if self.is_release else self.source

    @property
    def is_release(self) -> bool:
        return not self.outlines and self.source in releases()

    def name_of(self, outline: Outline) -> str | None:
        """The `sae_name` that gives this one alone."""
        if not outline.member or self.outlines or self.is_release:
            return outline.member or self.name
        path = PurePosixPath(self.name or "")
        return str((path.parent if _is_one_of_many(path) else path) / f"{outline.member}.safetensors")

    def files(self, outlines: list[Outline]) -> list[Path]:
        """Those of a folder."""
        paths = [*(Path(self.source, name) for name in CONFIGURATIONS), *(Path(own.weights) for own in outlines)]
        return [path for path in paths if self.outlines and path.is_file()]


def find_source(workspace: Workspace, arguments: RegisterSae, model: ModelRecord) -> SaeSource:
    source, name = arguments.source, arguments.sae_name
    if path := workspace.locate(source):
        return _on_disk(workspace, workspace.confine(path / (name or "")), arguments.hook_name, model)
    if release := as_release(source, name):
        if release[1] and (reason := why_refused(releases()[release[0]], release[1])):
            raise Refusal(reason)
        return SaeSource(*release)
    if source in releases():
        examples = ", ".join(sae["id"] for sae in releases()[source]["saes"][:4])
        raise Refusal(
            f"Release {source} needs a `sae_name` that it has, such as {examples}. "
            'list_assets(kind="published_sae") lists them.'
        )
    if "/" not in source:
        raise Refusal(
            f"{source!r} is not a SAELens release, a hub repository (owner/name) or a readable folder. "
            'list_assets(kind="published_sae") lists the releases for a model.'
        )
    if name and (PurePosixPath(name).is_absolute() or ".." in name):
        raise Refusal("`sae_name` must be a folder inside the repository.")
    return SaeSource(source, name)


def _is_one_of_many(path: Path | PurePosixPath) -> bool:
    """Whether it is a file of a folder that has one for each layer."""
    return bool(QWEN_SCOPE_FILE.fullmatch(path.name) or (SET_MEMBER.fullmatch(path.name) and path.suffix))


def _on_disk(workspace: Workspace, path: Path, hook_name: str | None, model: ModelRecord) -> SaeSource:
    is_member = _is_one_of_many(path) or bool(SET_MEMBER.fullmatch(path.name) and not path.exists())
    folder, file = path.parent if is_member or path.is_file() else path, path.name if is_member else None
    location = Location(folder, file, folder.as_posix(), workspace.confine, is_local=True)
    outlines = outlines_at(location, hook_name, model.n_layers)
    outlines = [own for own in outlines if isinstance(own.weights, str) or workspace.confine(own.weights).is_file()]
    if not outlines:
        found = [*folder.glob("layer*.sae.pt"), *(own for own in folder.glob("[!.]*") if own.is_dir())]
        inside = ", ".join(sorted(own.name for own in found)[:20])
        raise Refusal(
            f"{path} holds no SAE: it needs the configuration and the weights as SAELens, sparsify, "
            "dictionary_learning, circuit-tracer, Gemma Scope or Qwen-Scope has them."
            + (f" Pass one of these as `sae_name`: {inside}." if inside else "")
        )
    for outline in outlines:
        check_outline(outline, model)
    return SaeSource(str(folder), file, outlines)


def fetch_outlines(source: SaeSource, hook_name: str | None, model: ModelRecord) -> tuple[Path, list[Outline]]:
    """Downloads a repository's configurations alone. The path is its folder in the cache."""
    entry = entry_of(source.source, source.name) if source.is_release else {}
    path = PurePosixPath(entry.get("path") or source.name or "")
    folder, file = (path.parent, path.name) if _is_one_of_many(path) else (path, None)
    # sparsify keeps its training configuration a folder or two up.
    wanted = [*(folder / name for name in CONFIGURATIONS), *(up / "config.json" for up in folder.parents[:2])]
    root = download(source.repository, [escape(str(own)) for own in wanted], [])
    location = Location(root / folder, file, str(source.repository / folder), lambda own: own, is_local=False)
    if source.is_release and releases()[source.source]["conversion_func"] == SET_LOADER:
        outlines = transcoder_set(location, hook_name, len(releases()[source.source]["saes"]))
    else:
        outlines = outlines_at(location, hook_name, model.n_layers)
    if not outlines:
        raise Refusal(
            f"{source.source} has no SAE at {source.name or 'its top level'}. Pass the SAE's folder as `sae_name`."
        )
    return root, [_with_entry(source, outline) for outline in outlines] if source.is_release else outlines


def _with_entry(source: SaeSource, outline: Outline) -> Outline:
    known = {
        "model_name": releases()[source.source]["model"],
        "neuronpedia_id": entry_of(source.source, outline.member or source.name).get("neuronpedia"),
    }
    return replace(outline, metadata=outline.metadata | known)


def fetch_weights(source: SaeSource, root: Path | None, outline: Outline) -> Path:
    """The file may turn out not to exist."""
    if isinstance(outline.weights, str):
        address = urlsplit(outline.weights)
        name, _, file = address.path.lstrip("/").partition("/")
        repository, revision = f"{address.netloc}/{name}", parse_qs(address.query).get("revision", [None])[0]
    elif root is None:
        return outline.weights
    else:
        repository, revision = source.repository, root.name
        file = outline.weights.as_posix().removeprefix(f"{root.as_posix()}/")
    if not file or PurePosixPath(file).is_absolute() or ".." in file:
        raise Refusal(f"The configuration of {source.source} names a file outside its repository.")
    return download(repository, [escape(file)], [], revision) / file


def check_outline(outline: Outline, model: ModelRecord) -> None:
    if not outline.hooks:
        raise Refusal('The SAE does not name its hook. Pass one, such as hook_name="blocks.3.hook_resid_post".')
    site = site_named(outline.hooks[0], outline.output_hook)
    require_layer(site.layer, model)
    if outline.width and site.point != "raw_z":
        require_width(outline.width, model.d_model, model)
