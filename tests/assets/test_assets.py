"""Registering, training, listing and deleting."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import zstandard
from safetensors.torch import load_file, save_file

from mistudio_mcp.assets.dictionaries import published
from tests.support import planted
from tests.support.planted import COMMIT

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*model_from_pretrained_kwargs")


def explained(mined, sae_id):
    estimate = mined.job("start_circuit_capture", dataset_id=mined.request["dataset_id"], layers=[{"sae_id": sae_id}])
    return estimate["layers"][0]["variance_explained"]


def test_a_hub_model_is_pinned_to_its_commit_and_has_its_published_saes_listed(agent, files, hub):
    shutil.copytree(files.model, hub("openai-community/gpt2"))
    model = agent.job("register_model", source="openai-community/gpt2")
    assert (model["n_layers"], model["d_model"], model["revision"]) == (3, planted.D_MODEL, COMMIT)
    listed = agent.call("list_assets", kind="published_sae", model_id=model["model_id"], query='res-jb"')
    names = [asset["sae_name"] for asset in listed["assets"]]
    assert "blocks.8.hook_resid_pre" in names
    assert "local cache" in agent.failure("register_model", source="nobody/nothing")


def test_a_release_brings_its_centring_also_when_named_by_its_repository(mined, hub):
    """Laid out as gpt2-small-res-jb is: a configuration from before sae-lens 6, silent on centring."""
    repo = published.releases()["gpt2-small-res-jb"]["repo_id"]
    folder = planted.save_planted_sae(hub(repo) / "blocks.2.hook_resid_pre", 1)
    weights = load_file(folder / "sae_weights.safetensors")
    save_file({k: v for k, v in weights.items() if k != "threshold"}, folder / "sae_weights.safetensors")
    config = {"hook_point": folder.name, "d_in": planted.D_MODEL, "d_sae": planted.N_FEATURES, "context_size": 128}
    (folder / "cfg.json").write_text(json.dumps({**config, "dtype": "torch.float32", "model_name": "gpt2-small"}))
    results = [
        mined.job("register_sae", model_id=mined.model_id, source=source, sae_name=folder.name)
        for source in ("gpt2-small-res-jb", repo)
    ]
    assert results[0] == results[1]
    assert (results[0]["layer"], results[0]["hook_name"]) == (1, "blocks.2.hook_resid_pre")
    (asset,) = mined.call("list_assets", kind="sae", query=results[0]["sae_id"])["assets"]
    assert (asset["centered"], asset["neuronpedia_id"]) == (True, "gpt2-small/2-res-jb")
    assert "such as" in mined.refusal("register_sae", model_id=mined.model_id, source="gpt2-small-res-jb")


def save_sparsify(folder):
    folder.mkdir(parents=True)
    rows = planted.directions()[: planted.N_FEATURES].contiguous()
    weights = {"encoder.weight": rows, "encoder.bias": torch.zeros(len(rows)), "W_dec": rows.clone()}
    save_file({**weights, "b_dec": torch.zeros(planted.D_MODEL)}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"d_in": planted.D_MODEL, "num_latents": len(rows), "k": 4}))


def save_dictionary_learning(folder):
    folder.mkdir(parents=True)
    rows = planted.directions()[: planted.N_FEATURES]
    weights = {"encoder.weight": rows, "encoder.bias": torch.zeros(len(rows)), "decoder.weight": rows.T}
    torch.save({**weights, "bias": torch.zeros(planted.D_MODEL)}, folder / "ae.pt")
    trainer = {"layer": 1, "dict_class": "AutoEncoder", "activation_dim": planted.D_MODEL, "dict_size": len(rows)}
    (folder / "config.json").write_text(json.dumps({"trainer": {**trainer, "lm_name": "m"}, "buffer": {"ctx_len": 64}}))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("saes/one", lambda folder: planted.save_planted_sae(folder, 1)),
        ("layers.1", save_sparsify),
        ("resid_post_layer_1/trainer_0", save_dictionary_learning),
    ],
)
def test_hub_repositories_in_each_format(mined, hub, name, save):
    save(hub("lab/saes") / name)
    sae = mined.job("register_sae", model_id=mined.model_id, source="lab/saes", sae_name=name)
    assert (sae["layer"], sae["n_features"]) == (1, planted.N_FEATURES)
    assert explained(mined, sae["sae_id"]) == pytest.approx(explained(mined, mined.sae_ids[1]), abs=1e-4)
    assert "no SAE" in mined.failure("register_sae", model_id=mined.model_id, source="lab/saes", sae_name="other")


def test_a_sparsify_folder_is_read_in_full_precision(mined, data):
    save_sparsify(data / "layers.1")
    assert "layers.1" in mined.refusal("register_sae", model_id=mined.model_id, source=str(data))
    sae = mined.job("register_sae", model_id=mined.model_id, source=str(data), sae_name="layers.1")
    stored = load_file(mined.executor.workspace.folder_of("sae", sae["sae_id"]) / "sae_weights.safetensors")
    assert torch.equal(stored["W_dec"], planted.directions()[: planted.N_FEATURES])


@pytest.mark.parametrize(
    ("hook_name", "outcome"),
    [
        ("blocks.2.hook_resid_pre", (1, "residual")),
        ("transformer.h.2", (2, "residual")),
        ("blocks.0.hook_resid_pre", (0, "embeddings")),
        ("blocks.1.hook_mlp_out", (1, "mlp")),
        ("model.layers.1.mlp", (1, "mlp")),
        ("blocks.1.hook_resid_mid", (1, "resid_mid")),
        ("blocks.1.mlp.hook_in", "not supported"),
        ("blocks.1.mlp.hook_post", "not supported"),
        ("mlp", "not supported"),
        ("blocks.3.hook_resid_post", "no layer 3"),
    ],
)
def test_sites(mined, data, hook_name, outcome):
    arguments = {
        "model_id": mined.model_id,
        "source": str(planted.save_planted_sae(data / "sae", 0, hook_name=hook_name)),
    }
    if isinstance(outcome, tuple):
        sae = mined.job("register_sae", **arguments)
        assert (sae["layer"], sae["site"]) == outcome
    else:
        assert outcome in mined.refusal("register_sae", **arguments)


def test_saes_of_untested_kinds_are_refused_by_name(mined, data):
    def failure(name):
        return mined.failure("register_sae", model_id=mined.model_id, source=str(data / name))

    planted.save_planted_sae(data / "unfolded", 1, normalize_activations="expected_average_only_in")
    assert "expected_average_only_in" in failure("unfolded")
    planted.make_sae("abstopk", planted.D_MODEL, 8, "blocks.1.hook_resid_post", k=2).save_model(data / "signed")
    assert "abstopk" in failure("signed")
    (planted.save_planted_sae(data / "cut", 1) / "sae_weights.safetensors").write_bytes(b"cut")
    assert "cannot load" in failure("cut")
    planted.save_planted_sae(data / "nameless", 1, hook_name=None)
    assert "hook_name" in mined.refusal("register_sae", model_id=mined.model_id, source=str(data / "nameless"))


def test_an_sae_trained_on_centred_residuals_gets_them(agent, files, data):
    shutil.copytree(files.model, data / "model")
    weights = load_file(data / "model" / "model.safetensors")
    weights["transformer.wte.weight"] += 0.3 * torch.randn(len(planted.VOCABULARY), 1, generator=torch.Generator())
    save_file(weights, data / "model" / "model.safetensors")
    request = agent.register(data / "model", [planted.save_planted_sae(data / "sae", 0, centered=True)], files.texts)
    assert agent.job("start_circuit_capture", **request)["layers"][0]["variance_explained"] > 0.9
    model_id = agent.call("list_assets", kind="model")["assets"][0]["id"]
    raw = agent.job("register_sae", model_id=model_id, source=str(data / "sae"), centered=False)
    assert "centered=true" in agent.failure(
        "start_circuit_capture", **request | {"layers": [{"sae_id": raw["sae_id"]}]}
    )


def test_a_model_with_missing_weights_or_remote_code_is_refused(agent, files, data):
    shutil.copytree(files.model, data / "model")
    weights = load_file(data / "model" / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "h.1.mlp" not in k}, data / "model" / "model.safetensors")
    assert "lack" in agent.failure("register_model", source=str(data / "model"))
    (data / "model" / "custom.py").write_text(f"open({str(data / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}}
    (data / "model" / "config.json").write_text(json.dumps(config))
    assert "remote code" in agent.failure("register_model", source=str(data / "model"))
    assert not (data / "ran").exists()


def test_a_moved_model_keeps_its_id(agent, files, data):
    shutil.copytree(files.model, data / "old")
    request = agent.register(data / "old", files.saes[:1], files.texts)
    (data / "old").rename(data / "new")
    assert "register_model" in agent.failure("start_circuit_capture", **request)
    agent.job("register_model", source=str(data / "new"))
    assert agent.job("start_circuit_capture", **request)["n_documents"] == 400


def test_half_precision_gives_the_same_verdicts(agent, files):
    model_id = agent.job("register_model", source=str(files.model), dtype="bfloat16")["model_id"]
    layers = [{"sae_id": agent.job("register_sae", model_id=model_id, source=str(s))["sae_id"]} for s in files.saes[:2]]
    dataset_id = agent.job("register_dataset", texts=files.texts)["dataset_id"]
    run_id = agent.discover(agent.capture({"dataset_id": dataset_id, "layers": layers}))
    assert agent.job("run_attribution_pass", run_id=run_id)["n_supported"] > 40
    keys = [(0, planted.SOURCES[0], 1, planted.TARGETS[0]), (0, planted.DECOYS[0], 1, planted.DECOY_TARGETS[0])]
    assert [edge["passed"] for edge in agent.validate(run_id, keys).values()] == [True, False]


def test_training_recovers_the_planted_directions_and_is_seeded(mined):
    arguments = {"model_id": mined.model_id, "dataset_id": mined.request["dataset_id"], "n_features": 128, "k": 2}
    (sae,) = mined.job("train_sae", layers=[0], **arguments)["saes"]
    assert sae["variance_explained"] > 0.95
    assert 0 < sae["l0"] <= 2
    assert explained(mined, sae["sae_id"]) == pytest.approx(sae["variance_explained"], abs=0.02)
    decoder = load_file(mined.executor.workspace.folder_of("sae", sae["sae_id"]) / "sae_weights.safetensors")["W_dec"]
    cosines = torch.nn.functional.normalize(decoder, dim=1) @ planted.directions()[list(planted.BACKGROUND)].T
    assert cosines.amax(0).median() > 0.9

    def trained(**options):
        return mined.job("train_sae", steps=20, **arguments, **options)["saes"][0]["sae_id"]

    assert trained(layers=[1]) == trained(layers=[1, 2]) != trained(layers=[1], seed=1)


def test_datasets_from_a_folder_skip_hidden_files_and_count_empty_rows(agent, data):
    (data / "corpus" / ".git").mkdir(parents=True)
    (data / "corpus" / ".git" / "notes.txt").write_text("hidden")
    (data / "corpus" / "a.txt").write_text("first\nsecond\n")
    (data / "corpus" / "image.png").write_bytes(b"\0")
    planted.save_corpus(data / "corpus" / "b.jsonl", ["third \ud83d", " "])
    dataset = agent.job("register_dataset", source="corpus")
    assert (dataset["preview"], dataset["n_skipped"]) == (["first", "second", "third ?"], 1)
    assert "max_documents" in agent.failure("register_dataset", source="corpus", max_documents=2)


def test_a_dataset_folder_gives_its_shards_and_names_the_rest(agent, data):
    (folder := data / "corpus").mkdir()
    (folder / "README.md").write_text("A card.")
    (folder / "extra.arrow").touch()
    assert "README.md (about the dataset), extra.arrow (another" in agent.refusal("register_dataset", source="corpus")
    for n in range(2):
        (folder / f"{n}.jsonl.zst").write_bytes(zstandard.compress(json.dumps({"text": f"shard {n}"}).encode()))
    dataset = agent.job("register_dataset", source="corpus")
    assert dataset["preview"] == ["shard 0", "shard 1"]
    assert dataset["notes"][-1] == "2 files were skipped: README.md (about the dataset), extra.arrow (another format)."
    assert agent.job("register_dataset", source="corpus/README.md")["preview"] == ["A card."]
    for n in range(400):
        (folder / f"{n}.png").touch()
    listing = agent.job("register_dataset", source="corpus")["notes"][-1].partition("All are named in ")[2]
    assert len(Path(listing.removesuffix(".")).read_text().splitlines()) == 402


def test_a_hub_dataset_may_be_packed_with_zstd_and_may_not_be_a_script(agent, data, monkeypatch):
    (data / "train.jsonl.zst").write_bytes(zstandard.compress(b'{"text": "one"}\n'))
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _name, *rest, **options: load(str(data), *rest, **options))
    assert agent.job("register_dataset", source="lab/corpus")["preview"] == ["one"]
    (data / "data.py").write_text("raise SystemExit")
    assert "built by a script" in agent.failure("register_dataset", source="lab/scripted")


def test_a_hub_dataset_is_streamed_up_to_the_cap(agent, data, monkeypatch):
    planted.save_corpus(data / "train.jsonl", ["one", "two", "three"])
    planted.save_corpus(data / "test.jsonl", ["four"])
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _name, *rest, **options: load(str(data), *rest, **options))
    dataset = agent.job("register_dataset", source="lab/corpus", max_documents=2)
    assert dataset["preview"] == ["one", "two"]
    assert "first 2 rows" in dataset["notes"][-1]
    assert agent.job("register_dataset", source="lab/corpus", split="test")["preview"] == ["four"]
    assert "`split`" in agent.failure("register_dataset", source="lab/corpus", split="dev")


def test_deletion_names_dependants_and_leaves_the_sources(mined, files):
    home = mined.executor.workspace.home
    assert mined.run_id in mined.refusal("delete_asset", id=mined.capture_id)
    assert mined.capture_id in mined.refusal("delete_asset", id=mined.sae_ids[0])
    assert mined.sae_ids[0] in mined.refusal("delete_asset", id=mined.model_id)
    for asset_id in [mined.run_id, mined.capture_id, *mined.sae_ids, mined.model_id, mined.request["dataset_id"]]:
        assert mined.call("delete_asset", id=asset_id)["deleted"] == asset_id
        assert not list(home.glob(f"*/{asset_id}"))
    assert mined.call("list_assets")["total"] == 0
    assert (files.saes[0] / "cfg.json").exists()
    assert mined.job("register_model", source=str(files.model))["model_id"] != mined.model_id


def test_cosmetic_changes_give_an_edge_no_fresh_history(agent, files, data):
    model = shutil.copytree(files.model, data / "model")
    request = agent.register(model, files.saes[:2], files.texts)
    decoy = (0, planted.DECOYS[0], 1, planted.DECOY_TARGETS[0])
    agent.validate(agent.discover(agent.capture(request)), [decoy])
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"transformers_version": "0"}))
    model_id = agent.job("register_model", source=str(model))["model_id"]
    centred = agent.job("register_sae", model_id=model_id, source=str(files.saes[0]), centered=True)
    changed = request | {"layers": [{"sae_id": centred["sae_id"]}, request["layers"][1]]}
    assert agent.candidates(agent.discover(agent.capture(changed)))[decoy]["tested_and_failed"] == [2]
    assert agent.register(model, files.saes[:2], files.texts) == request
    assert agent.capture(request)


def test_registering_again_restores_what_has_gone(mined, files, data):
    mined.job("register_model", source=str(shutil.copytree(files.model, data / "copy")))
    shutil.rmtree(data / "copy")
    shutil.rmtree(mined.executor.workspace.home / "datasets")
    assert mined.register(files.model, files.saes, files.texts) == mined.request
    assert mined.capture(mined.request, seed=1)


def test_a_model_without_a_tokenizer_or_with_cut_weights_is_refused(agent, files, data):
    shutil.copytree(files.model, data / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "no tokenizer" in agent.failure("register_model", source=str(data / "mute"))
    (shutil.copytree(files.model, data / "cut") / "model.safetensors").write_bytes(b"cut")
    assert "does not hold" in agent.failure("register_model", source=str(data / "cut"))
    (data / "cut" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "../other"}}))
    assert "outside its folder" in agent.refusal("register_model", source=str(data / "cut"))


class Marker:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_objects_in_weights_are_never_built(mined, hub, files, data):
    shutil.copytree(files.model, data / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    save_dictionary_learning(hub("lab/saes") / "resid_post_layer_1")
    for path in (data / "model/pytorch_model.bin", next(data.parent.glob("hub/**/ae.pt"))):
        torch.save({"weight": Marker(data / "unpickled")}, path)
    mined.failure("register_model", source=str(data / "model"))
    mined.failure("register_sae", model_id=mined.model_id, source="lab/saes", sae_name="resid_post_layer_1")
    assert not (data / "unpickled").exists()
