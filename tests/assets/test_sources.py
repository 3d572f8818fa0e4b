"""What registration measures, warns of and refuses, and how early."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mistudio_mcp.assets.dictionaries.published import releases, why_refused
from tests.support import families, layouts, planted
from tests.support.obvious import PlainModel

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*model_from_pretrained_kwargs")


def registered(agent, data, family):
    return agent.job("register_model", source=str(families.save_family(data / family, family)))["model_id"]


def planted_weights(rows):
    zeros = {"b_enc": torch.zeros(len(rows)), "b_dec": torch.zeros(rows.shape[1])}
    return {"W_enc": rows.T, "W_dec": rows, **zeros}


def test_nearly_all_of_the_registry_is_accepted_and_the_rest_is_neither_listed_nor_fetched(agent, files, hub):
    refused = {(name, s["id"]) for name, own in releases().items() for s in own["saes"] if why_refused(own, s["id"])}
    assert len(refused) < 0.02 * sum(len(own["saes"]) for own in releases().values())
    shutil.copytree(files.model, hub("google/gemma-2-2b"))
    model = {"model_id": agent.job("register_model", source="google/gemma-2-2b")["model_id"]}
    for release, word in [
        ("mntss-gemma-2-2b-2.5m-clt-as-per-layer", "Cross-layer"),
        ("temporal-sae-gemma-2-2b", "Temporal"),
        ("gemma-2-2b-res-befond-50m", "BeFOND"),
    ]:
        assert agent.call("list_assets", kind="published_sae", **model, query=release)["total"] == 0
        assert word in agent.refusal("register_sae", **model, source=release)
    assert agent.call("list_assets", kind="published_sae", **model, query="pt-transcoders")["total"] == 26
    # Nothing of it is in the cache, so this is found from the names alone.
    name = "layer_1/width_16k/canonical"
    assert "width of 2304" in agent.failure(
        "register_sae", **model, source="gemma-scope-2b-pt-mlp-canonical", sae_name=name
    )


def test_a_configuration_without_weights_shows_a_wrong_width_or_kind(mined, hub):
    root, weights = hub("lab/saes"), layouts.random_weights()
    layouts.save_sparsify(root / "layers.1", weights)
    layouts.save_dictionary_learning(root / "learnt", weights)
    layouts.save_sae_lens(root / "z", weights, "standard", "blocks.1.attn.hook_z")
    layouts.save_sae_lens(root / "signed", layouts.random_weights(96), "abstopk", "blocks.1.hook_resid_post", k=2)
    layouts.save_sparsify(root / "layers.2", weights, activation="groupmax")
    for path in [*root.glob("*/*.safetensors"), *root.glob("*/*.pt")]:
        path.unlink()
    for name, cause in [
        *((own, "width of 32") for own in ("layers.1", "learnt", "z")),
        ("signed", "abstopk"),
        ("layers.2", "groupmax"),
    ]:
        assert cause in mined.failure("register_sae", model_id=mined.model_id, source="lab/saes", sae_name=name)


def test_a_set_registers_in_one_call_wherever_its_files_lie(agent, data, hub):
    model = {"model_id": registered(agent, data, "gemma2")}
    by_layer = [layouts.random_weights(seed=layer) for layer in range(4)]
    layouts.save_transcoder_set(hub("mwhanna/qwen3-4b-transcoders"), by_layer, "threshold")
    scope = hub("google/scope")
    for layer, weights in enumerate(by_layer):
        layouts.save_gemma_scope(scope / f"layer_{layer}", weights)
    listed = [f"hf://google/scope/layer_{layer}/params.npz" for layer in range(4)]
    layouts.save_transcoder_set(hub("lab/list"), [], transcoders=listed)
    folder = layouts.save_transcoder_set(data / "set", by_layer, "threshold")
    sets = [agent.job("register_sae", **model, source=source)["saes"] for source in ("lab/list", str(folder))]
    release = {"source": "mwhanna-qwen3-4b-transcoders"}
    assert "no layer 4" in agent.failure("register_sae", **model, **release)
    one = agent.job("register_sae", **model, **release, sae_name="layer_2")
    assets = {asset["id"]: asset for asset in agent.call("list_assets", kind="sae")["assets"]}
    fingerprints = [[assets[sae["sae_id"]]["fingerprint"] for sae in own] for own in sets]
    assert fingerprints[0] == fingerprints[1]
    assert [(sae["layer"], sae["site"]) for sae in sets[0]] == [(layer, "transcoder") for layer in range(4)]
    assert assets[one["sae_id"]]["fingerprint"] == fingerprints[0][2]
    alone = {"source": "lab/list", "sae_name": assets[sets[0][2]["sae_id"]]["sae_name"]}
    assert agent.job("register_sae", **model, **alone)["sae_id"] == sets[0][2]["sae_id"]
    other = agent.job("register_sae", **model, **alone, hook_name="blocks.2.ln2.hook_normalized")
    assert other["hook_name"] == "blocks.2.ln2.hook_normalized"
    assert assets[one["sae_id"]]["neuronpedia_id"].startswith("qwen3-4b/2-")

    layouts.save_transcoder_set(folder, [by_layer[0], by_layer[0]], "threshold")
    again = agent.job("register_sae", **model, source=str(folder))
    assert again["replaces"] == [sets[1][1]["sae_id"]]


def test_cross_layer_transcoders_are_refused_by_name(mined, data, hub):
    def call(how, source, **options):
        return how("register_sae", model_id=mined.model_id, source=str(source), **options)

    weights = layouts.random_weights(planted.D_MODEL)
    layouts.save_transcoder_set(data / "clt", [], model_kind="cross_layer_transcoder")
    assert "Cross-layer" in call(mined.refusal, data / "clt")
    hub("google/gemma-scope-2-1b-pt").mkdir(parents=True)
    assert "Cross-layer" in call(mined.failure, "google/gemma-scope-2-1b-pt", sae_name="clt/width_262k_l0_big")
    layouts.save_transcoder_set(data / "deep", [weights | {"W_dec": weights["W_dec"][:, None].repeat(1, 3, 1)}])
    assert "Cross-layer" in call(mined.failure, data / "deep")
    layouts.save_sae_lens(data / "on", weights, "transcoder", "blocks.0.mlp.hook_in", "blocks.2.hook_mlp_out")
    assert "Cross-layer" in call(mined.refusal, data / "on")


def test_a_site_that_the_family_lacks_and_an_unknown_activation_are_refused(agent, data):
    weights = layouts.random_weights()
    parallel, normed = (registered(agent, data, family) for family in ("neox", "gemma2"))
    layouts.save_sae_lens(data / "mid", weights, "standard", "blocks.1.hook_resid_mid")
    assert "no `resid_mid`" in agent.failure("register_sae", model_id=parallel, source="mid")
    layouts.save_transcoder_set(data / "set", [weights], activation="TopK", k=4)
    assert "`activation` is TopK" in agent.refusal("register_sae", model_id=normed, source="set")
    layouts.save_sparsify(data / "layers.1.self_attn", weights)
    assert "rescaled" in agent.failure("register_sae", model_id=normed, source="layers.1.self_attn")


def test_a_renamed_sparsify_folder_takes_a_hook_name_and_names_its_checkpoint(mined, data):
    weights, model = layouts.random_weights(planted.D_MODEL), {"model_id": mined.model_id}
    layouts.save_sparsify(data / "best", weights, transcode=True)
    assert "hook_name" in mined.refusal("register_sae", **model, source="best")
    sae = mined.job("register_sae", **model, source="best", hook_name="h.2.mlp")
    assert (sae["layer"], sae["site"], sae["notes"]) == (2, "transcoder", [])
    for number, (training, note) in enumerate([
        ({"model": "lab/model"}, None),
        ({"model": "lab/model-it"}, "trained on lab/model-it"),
        ({"model": "lab/model", "revision": "step1000"}, "at step1000"),
    ]):  # fmt: skip
        folder = layouts.save_sparsify(data / f"run{number}" / "h.1", weights)
        (folder.parent / "config.json").write_text(json.dumps(training))
        notes = mined.job("register_sae", **model, source=str(folder))["notes"]
        assert [note in own for own in notes] == [True] * bool(note)


def test_a_dictionary_learning_sae_that_names_no_submodule_is_placed_where_it_fits(agent, data):
    model_id = registered(agent, data, "gpt2")
    dataset_id = agent.job("register_dataset", texts=families.texts(300, 0, (20, 40)))["dataset_id"]
    for site in ("residual", "mlp", "attention"):
        (sae,) = agent.job(
            "train_sae", model_id=model_id, dataset_id=dataset_id, layers=[1], site=site, k=layouts.K, steps=150
        )["saes"]
        weights = load_file(agent.executor.workspace.folder_of("sae", sae["sae_id"]) / "sae_weights.safetensors")
        weights["b_enc"] += weights["b_dec"] @ weights["W_enc"]
        layouts.save_dictionary_learning(data / site, weights, "AutoEncoderTopK")
        placed = agent.job("register_sae", model_id=model_id, source=site)
        assert (placed["site"], placed["layer"]) == (site, 1)
        assert "variance explained" in placed["notes"][0]


@pytest.mark.parametrize("centered", [False, True])
def test_an_old_configuration_that_is_silent_on_centring_is_measured(agent, files, data, centered):
    shutil.copytree(files.model, data / "model")
    weights = load_file(data / "model" / "model.safetensors")
    weights["transformer.wte.weight"] += 0.1 * torch.rand(len(planted.VOCABULARY), 1, generator=torch.Generator())
    save_file(weights, data / "model" / "model.safetensors")
    sae = planted_weights(planted.directions()[: planted.N_FEATURES])
    sae["b_dec"] += 0 if centered else 0.05
    layouts.save_sae_lens(data / "sae", sae, "standard", None)
    config = {"hook_point": "blocks.0.hook_resid_post", "d_in": planted.D_MODEL, "d_sae": planted.N_FEATURES}
    (data / "sae" / "cfg.json").write_text(json.dumps(config | {"dtype": "torch.float32"}))
    model_id = agent.job("register_model", source="model")["model_id"]
    assert "`centered`" in agent.job("register_sae", model_id=model_id, source="sae")["notes"][0]
    assert agent.call("list_assets", kind="sae")["assets"][0]["centered"] == centered


def test_an_sae_trained_on_folded_value_biases_sees_z_without_them(agent, data):
    model_id, weights = registered(agent, data, "gpt2"), layouts.random_weights()
    options = {"fold_value_biases": True, "fold_ln": True, "center_writing_weights": True}
    metadata = {"model_from_pretrained_kwargs": options}
    layouts.save_sae_lens(data / "z", weights, "standard", "blocks.1.attn.hook_z", metadata=metadata)
    sae_id = agent.job("register_sae", model_id=model_id, source="z")["sae_id"]
    seen = agent.job(
        "inspect_prompt", model_id=model_id, prompt="ba", nodes=[f"feature:{sae_id}:{n}" for n in range(16)]
    )
    plain = PlainModel(data / "gpt2")
    block = plain.blocks[1]
    # On BOS every head reads its own value, and folding leaves of that the normalised stream times the weights.
    normalized = torch.nn.functional.layer_norm(plain.residuals([0])[0][0], (layouts.WIDTH,)) * block.ln_1.weight
    folded = normalized @ block.attn.c_attn.weight[:, -layouts.WIDTH :]
    expected = ((folded - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu()[:16]
    assert [node["values"][0] for node in seen["nodes"]] == pytest.approx(expected.tolist(), abs=1e-3)
    assert expected.max() > 0.1


def test_a_set_may_not_name_files_outside_the_readable_folders(mined, data, hub, tmp_path):
    layouts.save_transcoder_set(tmp_path / "secret", [layouts.random_weights(planted.D_MODEL)])
    outside = [str(tmp_path / "secret" / "layer_0.safetensors")]
    layouts.save_transcoder_set(data / "set", [], transcoders=outside)
    assert "may read" in mined.refusal("register_sae", model_id=mined.model_id, source="set")
    layouts.save_transcoder_set(hub("lab/set"), [], transcoders=outside)
    assert "outside its repository" in mined.failure("register_sae", model_id=mined.model_id, source="lab/set")
