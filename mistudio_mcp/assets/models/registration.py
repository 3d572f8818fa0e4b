"""Registering a language model, and loading it again."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from mistudio_mcp.assets.hub import download
from mistudio_mcp.assets.models.lexicon import save_lexicon
from mistudio_mcp.assets.models.schemas import RegisteredModel, RegisterModel
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Admission, Job
from mistudio_mcp.jobs.tasks import Task
from mistudio_mcp.schema import Json, call, digest, recorded
from mistudio_mcp.store.files import Stamp, changed_file, signature, stamp
from mistudio_mcp.store.records import ModelRecord, new_id
from mistudio_mcp.store.workspace import Workspace

if TYPE_CHECKING:
    from mistudio_mcp.engine.model import LanguageModel

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In transformers's order of preference.
_TOKENIZER = ("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "chat_template.*")
_CONFIGURATION = ("config.json", "generation_config.json", "*.index.json")
_COSMETIC_KEYS = ("transformers_version", "_name_or_path", "name_or_path", "use_cache")


def admit(workspace: Workspace, arguments: RegisterModel) -> Admission:
    folder = workspace.locate(arguments.source)
    if folder and arguments.revision:
        raise Refusal("`revision` applies to hub ids, and `source` is a folder. Leave it out.")

    def still_loads(task: Task) -> bool:
        record = workspace.catalog.get(ModelRecord, task.outputs[0])
        return not changed_file(Path(record.weights_folder), record.files)

    files = _readable_files(workspace, folder) if folder else []
    return Admission(inputs=[(str(path), signature(path)) for path in files], still_holds=still_loads)


def register(job: Job, arguments: RegisterModel) -> RegisteredModel:
    folder, revision, paths = fetch_model(job, arguments.source, arguments.revision)
    job.progress(0.5, "Fingerprinting.")
    files = stamp(paths)
    fingerprint = _fingerprint(folder, files)
    job.progress(0.6, "Loading the model.")
    configuration = _settings(folder / "config.json")
    saved_as = configuration.get("dtype") or configuration.get("torch_dtype")
    dtype = job.device.dtype_for(saved_as) if arguments.dtype == "auto" else arguments.dtype
    model = job.device.model(fingerprint, folder, dtype)
    record = ModelRecord(
        id=new_id("model"),
        arguments=recorded(arguments),
        source=arguments.source if revision else str(folder),
        revision=revision,
        weights_folder=str(folder),
        files=files,
        fingerprint=fingerprint,
        dtype=dtype,
        architecture=model.architecture,
        n_layers=len(model.blocks),
        n_heads=model.n_heads,
        d_model=model.d_model,
        context_size=model.context_size,
        has_layer_norm=model.has_layer_norm,
        has_parallel_blocks=model.has_parallel_blocks,
        blocks_path=model.blocks_path,
        n_neurons=[own.outlets["post"].width if own.has("post") else 0 for own in model.anatomy],
        layers_without_pattern=[at for at, own in enumerate(model.anatomy) if own.pattern is None],
        other_head_counts={at: own.n_heads for at, own in enumerate(model.anatomy) if own.n_heads != model.n_heads},
    )
    # The same weights keep their id wherever they now lie, so that their SAEs and captures still apply.
    for known in job.catalog.find(ModelRecord, fingerprint=fingerprint, dtype=dtype):
        record.id, record.created_at = known.id, known.created_at
    save_lexicon(job.staging(record.id), model)
    job.keep(record)
    return RegisteredModel(
        model_id=record.id,
        n_layers=record.n_layers,
        d_model=record.d_model,
        n_heads=record.n_heads,
        dtype=dtype,
        revision=revision,
        next="To trace a task, call define_behavior. To mine a corpus, "
        f"{call('list_assets', kind='published_sae', model_id=record.id)} shows SAEs for register_sae. "
        "If there are none, call register_dataset and train_sae.",
    )


def fetch_model(job: Job, source: str, revision: str | None) -> tuple[Path, str | None, list[Path]]:
    """Its folder, its hub commit if it has one, and its files."""
    if folder := job.workspace.locate(source):
        return folder, None, _readable_files(job.workspace, folder)
    job.progress(0.05, "Downloading.")
    folder = download_model(source, revision)
    return folder, folder.name, _files(folder)


def load_model(job: Job, record: ModelRecord) -> "LanguageModel":
    folder = Path(record.weights_folder)
    if record.revision and changed_file(folder, record.files):
        folder = download_model(record.source, record.revision)
    if name := changed_file(folder, record.files):
        raise Refusal(
            f"{folder / name} is missing or has changed since model {record.id} was registered. "
            "Restore it, or call register_model with the folder in which the weights now lie."
        )
    return job.device.model(record.fingerprint, folder, record.dtype)


def download_model(repo: str, revision: str | None) -> Path:
    for weights in _WEIGHTS:
        folder = download(repo, [weights, *_TOKENIZER, *_CONFIGURATION], ["*/*"], revision)
        if any(folder.glob(weights)):
            break
    return folder


def _files(folder: Path) -> list[Path]:
    weights = next((found for pattern in _WEIGHTS if (found := list(folder.glob(pattern)))), [])
    named = [folder / name for name in _named_files(folder)]
    if not (weights or named) or not (folder / "config.json").is_file():
        raise Refusal(
            f"{folder} is not a model in the Hugging Face format: it needs config.json, a tokenizer, and "
            "model.safetensors or pytorch_model.bin (whole or in shards)."
        )
    others = (path for pattern in (*_TOKENIZER, *_CONFIGURATION) for path in folder.glob(pattern))
    return sorted(path for path in {*weights, *named, *others} if path.is_file())


def _named_files(folder: Path) -> set[str]:
    """Further files that the configuration tells transformers to read."""
    names: set[str] = set()
    for path in (
        path for pattern in ("*.index.json", "config.json", "tokenizer_config.json") for path in folder.glob(pattern)
    ):
        settings = _settings(path)
        try:
            names |= {*settings.get("weight_map", {}).values(), *settings.get("fast_tokenizer_files", [])}
            names |= {settings.get("transformers_weights") or "config.json"} - {"config.json"}
            outside = any(Path(name).name != name for name in names)
        except (TypeError, AttributeError) as error:
            raise Refusal(f"{path} is not as transformers writes it. Save the model again.") from error
        if outside:
            raise Refusal(f"{path} names a file outside its folder. Save the model again.")
    return names


def _settings(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Refusal(f"{path} is not a JSON object. Save the model again.") from error


def _readable_files(workspace: Workspace, folder: Path) -> list[Path]:
    for entry in folder.glob("[!.]*"):
        workspace.confine(entry)
    return [path for path in _files(folder) if workspace.confine(path)]


def _fingerprint(folder: Path, files: list[Stamp]) -> str:
    """Evidence hangs on this, so layout, version stamps and generation settings don't count."""

    def content(file: Stamp) -> object:
        if not file.name.endswith(".json"):
            return file.sha256
        return {key: value for key, value in _settings(folder / file.name).items() if key not in _COSMETIC_KEYS}

    return digest([(file.name, content(file)) for file in files if file.name != "generation_config.json"])
