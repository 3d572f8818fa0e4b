"""Registering a language model, and loading it again."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from mistudio_mcp.assets.hub import download
from mistudio_mcp.assets.schemas import RegisteredModel, RegisterModel
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Admission, Job
from mistudio_mcp.schema import abridged, call
from mistudio_mcp.store.files import Stamp, changed_file, digest, signature, stamp
from mistudio_mcp.store.records import ModelRecord, new_id
from mistudio_mcp.store.workspace import Workspace

if TYPE_CHECKING:
    from mistudio_mcp.engine.model import LanguageModel

VOCABULARY_FILE = "vocabulary.json"

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In transformers's order of preference.
_TOKENIZER = ("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "chat_template.*")
_CONFIGURATION = ("config.json", "generation_config.json", "*.index.json")


def admit(workspace: Workspace, arguments: RegisterModel) -> Admission:
    folder = workspace.locate(arguments.source)
    if folder is None:
        return Admission()
    if arguments.revision:
        raise Refusal("`revision` applies to hub ids, and `source` is a folder. Leave it out.")
    return Admission(inputs=[(str(path), signature(path)) for path in _readable_files(workspace, folder)])


def register(job: Job, arguments: RegisterModel) -> RegisteredModel:
    folder = job.workspace.locate(arguments.source)
    if folder is None:
        job.progress(0.05, "Downloading.")
        folder = _download(arguments.source, arguments.revision)
        source, revision, paths = arguments.source, folder.name, _files(folder)
    else:
        source, revision, paths = str(folder), None, _readable_files(job.workspace, folder)
    job.progress(0.5, "Fingerprinting.")
    files = stamp(paths)
    fingerprint = _fingerprint(files)
    job.progress(0.6, "Loading the model.")
    model = job.device.model(fingerprint, folder, arguments.dtype)
    record = ModelRecord(
        id=new_id("model"),
        arguments=abridged(arguments),
        source=source,
        revision=revision,
        weights_folder=str(folder),
        files=files,
        fingerprint=fingerprint,
        dtype=arguments.dtype,
        architecture=model.architecture,
        n_layers=len(model.blocks),
        n_heads=model.n_heads,
        d_model=model.d_model,
        context_size=model.context_size,
        has_layer_norm=model.has_layer_norm,
        blocks_path=model.blocks_path,
    )
    # The same weights keep their id wherever they now lie, so that their SAEs and captures still apply.
    for known in job.catalog.find(ModelRecord, fingerprint=fingerprint, dtype=arguments.dtype):
        record.id, record.created_at = known.id, known.created_at
    (job.staging(record.id) / VOCABULARY_FILE).write_text(json.dumps(model.vocabulary()), encoding="utf-8")
    job.keep(record)
    return RegisteredModel(
        model_id=record.id,
        n_layers=record.n_layers,
        d_model=record.d_model,
        revision=revision,
        next=f"{call('list_assets', kind='published_sae', model_id=record.id)} shows SAEs for register_sae. "
        "If there are none, call register_dataset and train_sae.",
    )


def load_model(job: Job, record: ModelRecord) -> "LanguageModel":
    folder = Path(record.weights_folder)
    if record.revision and changed_file(folder, record.files):
        folder = _download(record.source, record.revision)
    if name := changed_file(folder, record.files):
        raise Refusal(
            f"{folder / name} is missing or has changed since model {record.id} was registered. "
            "Restore it, or call register_model with the folder in which the weights now lie."
        )
    return job.device.model(record.fingerprint, folder, record.dtype)


def vocabulary(workspace: Workspace, record: ModelRecord) -> list[str]:
    tokens: list[str] = json.loads((workspace.folder(record) / VOCABULARY_FILE).read_text(encoding="utf-8"))
    return tokens


def _download(repo: str, revision: str | None) -> Path:
    for weights in _WEIGHTS:
        folder = download(repo, [weights, *_TOKENIZER, *_CONFIGURATION], ["*/*"], revision)
        if any(folder.glob(weights)):
            break
    return folder


def _files(folder: Path) -> list[Path]:
    weights = next((found for pattern in _WEIGHTS if (found := list(folder.glob(pattern)))), [])
    if not weights or not (folder / "config.json").is_file():
        raise Refusal(
            f"{folder} is not a model in the Hugging Face format: it needs config.json, a tokenizer, and "
            "model.safetensors or pytorch_model.bin (whole or in shards)."
        )
    for index in folder.glob("*.index.json"):
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Refusal(f"{index} is not a valid index of weights. Save the model again.") from error
        if any(Path(shard).name != shard for shard in shards):
            raise Refusal(f"{index} names weights outside its folder. Save the model again.")
    others = (path for pattern in (*_TOKENIZER, *_CONFIGURATION) for path in folder.glob(pattern))
    return sorted({*weights, *(path for path in others if path.is_file())})


def _readable_files(workspace: Workspace, folder: Path) -> list[Path]:
    paths = _files(folder)
    for path in paths:
        workspace.confine(path)
    return paths


def _fingerprint(files: list[Stamp]) -> str:
    """Of the weights, configuration and tokenizer."""
    return digest([(file.name, file.sha256) for file in files if file.name != "generation_config.json"])
