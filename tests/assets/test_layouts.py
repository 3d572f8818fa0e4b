"""Each library's layout on a tiny model of a matching family, against plain hooks and sae-lens's own loaders."""
# ruff: noqa: E501

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import pytest
import torch
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders as loaders
from torch.nn.functional import rms_norm

from mistudio_mcp.assets.dictionaries.placing import Placement
from mistudio_mcp.assets.dictionaries.storing import fingerprint_of
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.store.records import SaeRecord
from tests.support import families, layouts
from tests.support.agent import in_process
from tests.support.layouts import N_FEATURES, WIDTH, K
from tests.support.obvious import PlainModel

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(model_from_pretrained_kwargs|repo_id)")
CPU = torch.device("cpu")
PROMPT = " ".join(families.WORDS[3:14])


@dataclass
class Case:
    family: str
    address: str
    """A release or a repository, and the name in it."""
    save: Callable
    loader: str | Callable
    """sae-lens's, or where it has none, what makes the expected dictionary from the weights."""
    site: str
    writes: str
    """A module, for its output, or module< for its input."""
    reads: str | None = None
    width: int = WIDTH


def expected(architecture, **options):
    def make(folder, weights):
        hooks = ["blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out"][: 1 + ("transcoder" in architecture)]
        return SAE.load_from_disk(layouts.save_sae_lens(folder, weights, architecture, *hooks, **options))

    return make


def sae_lens(architecture, *hooks, **options):
    return lambda folder, weights: layouts.save_sae_lens(folder, weights, architecture, *hooks, **options)


def learning(dict_class, **options):
    return partial(layouts.save_dictionary_learning, dict_class=dict_class, **options)


def in_set(*extras, **config):
    return lambda path, weights: layouts.save_transcoder_set(path.parent, [weights] * 2, *extras, **config)


H, L, N = "transformer.h.1", "model.layers.1", "gpt_neox.layers.1"
SCOPE, SCOPE_2, LEARNT = "lab/gemma-scope-2b-pt", "google/gemma-scope-2-1b-pt", "dictionary_learning_1"
AFTER_MLP, BEFORE_MLP = f"{L}.post_feedforward_layernorm", f"{L}.pre_feedforward_layernorm"
GS, GS2, IN_LAYER = layouts.save_gemma_scope, layouts.save_gemma_scope_2, "layer_1/width_16k/average_l0_9"
TO_MLP = "blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out"
# fmt: off
CASES = {
    "mlp": Case("gpt2", "lab/s a", sae_lens("standard", "blocks.1.hook_mlp_out"), "sae_lens", "mlp", f"{H}.mlp"),
    "attention": Case("neox", "lab/s a", sae_lens("topk", "blocks.1.hook_attn_out", k=K), "sae_lens", "attention", f"{N}.attention"),
    "attention after its norm": Case("olmo2", "lab/s a", sae_lens("jumprelu", "blocks.1.hook_attn_out"), "sae_lens", "attention", f"{L}.post_attention_layernorm"),
    "z": Case("gpt2", "lab/s a", sae_lens("standard", "blocks.1.attn.hook_z", reshape_activations="hook_z"), "sae_lens", "hook_z", f"{H}.attn.c_proj<"),
    "embeddings": Case("gpt2", "lab/s a", sae_lens("standard", "hook_embed"), "sae_lens", "embeddings", "transformer.wte"),
    "first input": Case("gpt2", "lab/s a", sae_lens("standard", "blocks.0.hook_resid_pre"), "sae_lens", "embeddings", "transformer.h.0<"),
    "resid_mid": Case("llama", "lab/s a", sae_lens("standard", "blocks.1.hook_resid_mid"), "sae_lens", "resid_mid", f"{L}.self_attn", f"{L}.post_attention_layernorm<"),
    "transcoder": Case("gpt2", "lab/s a", sae_lens("transcoder", *TO_MLP), "sae_lens", "transcoder", f"{H}.mlp", f"{H}.mlp<"),
    "skip transcoder": Case("neox", "lab/s a", sae_lens("topk_skip_transcoder", *TO_MLP, k=K), "sae_lens", "transcoder", f"{N}.mlp", f"{N}.mlp<"),
    "scope residual": Case("gemma2", f"{SCOPE}-res {IN_LAYER}", GS, "gemma_2", "residual", L),
    "scope embeddings": Case("gemma2", f"{SCOPE}-res embedding/width_4k/average_l0_6", GS, "gemma_2", "embeddings", "model.embed_tokens"),
    "scope mlp": Case("gemma2", f"{SCOPE}-mlp {IN_LAYER}", GS, "gemma_2", "mlp", AFTER_MLP),
    "scope z": Case("gemma2", f"{SCOPE}-att {IN_LAYER}", GS, "gemma_2", "hook_z", f"{L}.self_attn.o_proj<", width=64),
    "scope transcoder": Case("gemma2", f"{SCOPE}-transcoders {IN_LAYER}", GS, "gemma_2_transcoder", "transcoder", AFTER_MLP, f"{BEFORE_MLP}<normalized"),
    "scope 2 residual": Case("gemma3", f"{SCOPE_2} resid_post_all/layer_1_width_16k_l0_big", GS2, "gemma_3", "residual", L),
    "scope 2 z": Case("gemma3", f"{SCOPE_2} attn_out_all/layer_1_width_16k_l0_big", GS2, "gemma_3", "hook_z", f"{L}.self_attn.o_proj<", width=64),
    "scope 2 mlp": Case("gemma3", f"{SCOPE_2} mlp_out_all/layer_1_width_16k_l0_big", GS2, "gemma_3", "mlp", AFTER_MLP),
    "scope 2 transcoder": Case("gemma3", f"{SCOPE_2} transcoder_all/layer_1_width_16k_l0_big_affine", GS2, "gemma_3", "transcoder", AFTER_MLP, BEFORE_MLP),
    "qwen": Case("qwen3", f"lab/SAE-Res-Qwen3-8B-Base-W64K-L0_{K} layer1.sae.pt", layouts.save_qwen_scope, "qwen_scope", "residual", L),
    "sparsify": Case("neox", "lab/s layers.1", layouts.save_sparsify, "sparsify", "residual", N),
    "sparsify h": Case("gpt2", "lab/s h.1/seed0", layouts.save_sparsify, expected("topk", k=K), "residual", H),
    "sparsify attention": Case("neox", "lab/s layers.1.attention", layouts.save_sparsify, "sparsify", "attention", f"{N}.attention"),
    "sparsify mlp before its norm": Case("gemma2", "lab/s layers.1.mlp", layouts.save_sparsify, "sparsify", "mlp", f"{L}.mlp"),
    "sparsify transcoder": Case("gemma3", "lab/s layers.1.mlp", partial(layouts.save_sparsify, transcode=True, skip_connection=True), expected("topk_skip_transcoder", k=K), "transcoder", f"{L}.mlp", f"{L}.mlp<"),
    "learnt": Case("neox", "lab/s t", learning("AutoEncoderTopK", submodule_name="resid_post_layer_1"), LEARNT, "residual", N),
    "learnt input": Case("neox", "lab/s t", learning("BatchTopKSAE", submodule_name="resid_layer_1", io="in"), LEARNT, "residual", f"{N}<"),
    "learnt mlp": Case("neox", "lab/s t", learning("GatedAutoEncoder", submodule_name="mlp_out_layer_1"), LEARNT, "mlp", f"{N}.mlp"),
    "learnt attention": Case("gpt2", "lab/s t", learning("JumpReluAutoEncoder", submodule_name="attn_out_1"), LEARNT, "attention", f"{H}.attn"),
    "learnt at the top": Case("gpt2", "lab/s ", learning("AutoEncoder", submodule_name="resid_post"), expected("standard"), "residual", H),
    "set": Case("qwen3", "lab/s layer_1.safetensors", in_set(), expected("transcoder"), "transcoder", f"{L}.mlp", f"{L}.mlp<"),
    "set with skip": Case("llama", "lab/s layer_1.safetensors", in_set("W_skip", "threshold", feature_input_hook="hook_resid_mid"), expected("jumprelu_skip_transcoder"), "transcoder", f"{L}.mlp", f"{L}.post_attention_layernorm<"),
    "set with k": Case("llama", "lab/s layer_1.safetensors", in_set(activation="topk", k=K), expected("topk_transcoder", k=K), "transcoder", f"{L}.mlp", f"{L}.mlp<"),
}
# fmt: on


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    with in_process(tmp_path_factory.mktemp("home"), tmp_path_factory.getbasetemp()) as agent:

        @cache
        def registered(family):
            folder = families.save_family(root / family, family)
            model_id = agent.job("register_model", source=str(folder))["model_id"]
            return agent, model_id, PlainModel(folder), LanguageModel(folder, "float32", CPU)

        yield registered


def tapped(plain, tokens, tap, change=0):
    """What is there, and the logits with `change` added to it."""
    path, is_input, form = tap.partition("<")
    module, seen = plain.model.get_submodule(path), []

    def visit(value):
        first, *rest = value if isinstance(value, tuple) else (value,)
        seen.append(first[0])
        return (first + change, *rest) if isinstance(value, tuple) else first + change

    register = module.register_forward_pre_hook if is_input else module.register_forward_hook
    with register(lambda *given: visit(given[-1])):
        logits = plain.model(torch.tensor([tokens])).logits[0]
    return rms_norm(seen[0], (WIDTH,), eps=1e-6) if form else seen[0], logits


def through_sae_lens(case, repo, name, monkeypatch):
    """Some of its loaders take the sizes from the names, or from the network."""
    sizes = {"d_in": case.width, "d_sae": N_FEATURES} | ({"d_out": WIDTH} if case.site == "transcoder" else {})
    shapes = {"w_enc": [case.width, N_FEATURES], "w_dec": [N_FEATURES, case.width]}
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", lambda *_: shapes)
    load = loaders.NAMED_PRETRAINED_SAE_LOADERS[case.loader]
    sae = SAE.from_pretrained(
        repo, name, converter=lambda cfg_overrides, **given: load(**given, cfg_overrides=cfg_overrides | sizes)
    )
    sae.turn_off_forward_pass_hook_z_reshaping()
    return sae


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@torch.no_grad()
def test_activations_error_and_suppression_equal_the_source_librarys(models, hub, tmp_path, monkeypatch, case):
    (agent, model_id, plain, model), (repo, name) = models(case.family), case.address.split(" ")
    repo = repo.replace("lab/", f"lab{list(CASES.values()).index(case)}/")  # Or a call would count as repeated.
    weights, root = layouts.random_weights(case.width), hub(repo)
    case.save(root / name, weights)
    from_hub = agent.job("register_sae", model_id=model_id, source=repo, sae_name=name or None)
    from_disk = agent.job("register_sae", model_id=model_id, source=str(root / name))
    record, copy = (agent.executor.workspace.catalog.get(SaeRecord, own["sae_id"]) for own in (from_hub, from_disk))
    assert (from_hub["site"], copy.fingerprint) == (case.site, record.fingerprint)
    is_named = isinstance(case.loader, str)
    sae = through_sae_lens(case, repo, name, monkeypatch) if is_named else case.loader(tmp_path / "sae", weights)
    # Evidence hangs on it, and version 1 loaded these through sae-lens.
    assert fingerprint_of(sae, Placement(record.site, False)) == record.fingerprint

    tokens = [0, *model.tokenize([PROMPT])[0]]
    read = tapped(plain, tokens, case.reads or case.writes)[0]
    written = read if case.site == "resid_mid" else tapped(plain, tokens, case.writes)[0]
    adapter = SaeAdapter.load(agent.executor.workspace.folder(record), False, CPU, record.mlp_input)
    at_site, activations = model.run(torch.tensor([tokens]), record.site, {})[0], sae.encode(read)
    assert torch.allclose(adapter.activations(at_site), activations, atol=1e-4)
    assert torch.allclose(sae(read) + adapter.error(at_site), written, atol=1e-4)

    feature = int(activations[-2].argmax())
    node, change = f"feature:{record.id}:{feature}", torch.zeros_like(written)
    change[-2] = -activations[-2, feature] * sae.W_dec[feature]
    seen = agent.job("inspect_prompt", model_id=model_id, prompt=PROMPT, edits=[{"node": node, "position": -2}])
    logits = [tapped(plain, tokens, case.writes, own)[1][-1] for own in (0, change)]
    before, after = (own.softmax(-1)[: len(model.tokenizer)].topk(5).values.tolist() for own in logits)
    assert [own["probability"] for own in seen["edited"]["predictions"]] == pytest.approx(after, rel=2e-4)
    assert before != pytest.approx(after, rel=2e-4)
