"""Tiny models and SAEs with weights set by hand, saved in the formats that users have.

In the planted model every concept has its own orthogonal direction. Attention is off, and the layer
norms are made linear by a huge epsilon, so each MLP neuron is exactly `write * relu(read)`.

  block 0  passes the embeddings on
  block 1  SOURCES[i] -> TARGETS[i];  a hidden direction -> DECOY_TARGETS[i];  INHIBITOR -| INHIBITED
  block 2  TARGETS[i] -> SINKS[i]

The words that carry DECOYS[i] also carry the hidden direction, so a decoy always fires with its target and
is not wired to it. Every direction also rides the skip connection. A feature has the same index in all SAEs.
"""

import json
from functools import cache

import numpy as np
import torch
from sae_lens import SAE
from sae_lens.registry import get_sae_class
from sae_lens.saes.sae import SAEMetadata
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPTJConfig,
    GPTNeoXConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

COMMIT = "c" * 40
D_MODEL = 96
SOURCES, TARGETS, SINKS = (0, 1, 2), (3, 4, 5), (6, 7, 8)
DECOYS, DECOY_TARGETS = (9, 10), (11, 12)
INHIBITOR, INHIBITED = 13, 14
BACKGROUND = tuple(range(15, 55))
SILENT = 55
N_FEATURES = 56
HIDDEN = (56, 57, 58)
MAGNITUDES = {"a": 1.0, "b": 1.5, "c": 2.0}
SPOKEN = (*SOURCES, *DECOYS, INHIBITOR, *BACKGROUND)
WORDS = [f"w{feature}{size}" for feature in SPOKEN for size in MAGNITUDES]
VOCABULARY = ["<bos>", "<unk>", "<sep>", "HUGE", *WORDS]


def save_tokenizer(folder, vocabulary=VOCABULARY):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<sep>", unk_token="<unk>"
    ).save_pretrained(folder)


@cache
def directions():
    """Orthonormal, and orthogonal to the all-ones vector, which layer norm removes."""
    noise = torch.randn(D_MODEL, D_MODEL - 1, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(torch.cat([torch.ones(D_MODEL, 1), noise], dim=1)).Q.T[1:]


@torch.no_grad()
def save_planted_model(folder):
    config = GPT2Config(
        vocab_size=len(VOCABULARY),
        n_positions=64,
        n_embd=D_MODEL,
        n_layer=3,
        n_head=2,
        n_inner=16,
        activation_function="relu",
        layer_norm_epsilon=1e8,
        bos_token_id=0,
        eos_token_id=2,
    )
    model, e = AutoModelForCausalLM.from_config(config), directions()
    for name, parameter in model.named_parameters():
        parameter.fill_(1e4 if "ln_" in name and name.endswith("weight") else 0)
    embedding = model.transformer.wte.weight
    hidden_partner = dict(zip((*DECOYS, INHIBITOR), HIDDEN, strict=True))
    for token, word in enumerate(VOCABULARY[4:], start=4):
        feature = int(word[1:-1])
        embedding[token] = MAGNITUDES[word[-1]] * e[feature]
        if feature in hidden_partner:
            embedding[token] += MAGNITUDES[word[-1]] * e[hidden_partner[feature]]
    # Special and outlier tokens light up two unrelated features, which would pair if they were counted.
    embedding[:3] = e[BACKGROUND[0]] + e[BACKGROUND[1]]
    embedding[3] = 40 * (e[BACKGROUND[2]] + e[BACKGROUND[3]])
    wiring = {
        1: [
            *((e[s], e[t]) for s, t in zip(SOURCES, TARGETS, strict=True)),
            *((e[h], e[t]) for h, t in zip(HIDDEN, DECOY_TARGETS, strict=False)),
            (2 * e[HIDDEN[2]] - e[INHIBITOR], e[INHIBITED]),
        ],
        2: [(e[t], e[s]) for t, s in zip(TARGETS, SINKS, strict=True)],
    }
    for block, neurons in wiring.items():
        mlp = model.transformer.h[block].mlp
        for neuron, (read, write) in enumerate(neurons):
            mlp.c_fc.weight[:, neuron], mlp.c_proj.weight[neuron] = read, write
    model.save_pretrained(folder)
    save_tokenizer(folder)


def make_sae(architecture, d_in, d_sae, hook_name, centered=False, metadata=None, **options):
    sae_class, config_class = get_sae_class(architecture)
    known = {"hook_name": hook_name, "context_size": 64, "prepend_bos": True, **(metadata or {})}
    if centered:
        known["model_from_pretrained_kwargs"] = {"center_writing_weights": True}
    return sae_class(config_class(d_in=d_in, d_sae=d_sae, metadata=SAEMetadata(**known), **options))


@torch.no_grad()
def save_planted_sae(folder, layer, first_feature=0, gain=1.0, **options):
    hook_name = options.pop("hook_name", f"blocks.{layer}.hook_resid_post")
    sae = make_sae("jumprelu", D_MODEL, first_feature + N_FEATURES, hook_name, **options)
    for parameter in sae.parameters():
        parameter.zero_()
    sae.W_dec[first_feature:] = directions()[:N_FEATURES] / gain
    sae.W_enc[:, first_feature:] = directions()[:N_FEATURES].T * gain
    sae.threshold.fill_(0.05)
    sae.save_model(folder)
    return folder


def corpus(n_documents, seed=0, extra=()):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice([*WORDS, *extra], rng.integers(12, 40))) for _ in range(n_documents)]


def save_corpus(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


RANDOM_WIDTH = 32
PROMPTS = [np.random.default_rng(n).integers(len(VOCABULARY), size=n).tolist() for n in (1, 7, 30, 12, 30)]
_SIZES = {"vocab_size": len(VOCABULARY), "bos_token_id": 0, "eos_token_id": 2, "initializer_range": 0.15}
_GPT = {"n_embd": RANDOM_WIDTH, "n_layer": 4, "n_head": 2, "n_positions": 64, **_SIZES}
MODERN = {
    "hidden_size": RANDOM_WIDTH,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "max_position_embeddings": 64,
    **_SIZES,
}
FAMILIES = {
    "gpt2": lambda: GPT2Config(**_GPT),
    "gptj": lambda: GPTJConfig(rotary_dim=8, **_GPT),
    "neox": lambda: GPTNeoXConfig(**MODERN),
    "llama": lambda: LlamaConfig(num_key_value_heads=1, **MODERN),
}


def save_random_model(folder, family):
    """Every part works in these, attention included, so any direction moves every later feature."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(FAMILIES[family]()).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@torch.no_grad()
def save_random_sae(folder, layer, architecture, residuals, n_features=160, tied=True, **options):
    """Each feature fires on about 6% of `residuals`. Untied, its decoder row is unrelated to what it detects."""
    torch.manual_seed(options.pop("seed", layer))
    if architecture == "topk":
        options["k"] = 10
    sae = make_sae(architecture, RANDOM_WIDTH, n_features, f"blocks.{layer}.hook_resid_post", **options)
    sae.W_enc.normal_(std=RANDOM_WIDTH**-0.5)
    sae.W_dec.copy_(
        (sae.W_enc.T if tied else torch.randn(n_features, RANDOM_WIDTH) / 6) * (0.5 + torch.rand(n_features, 1))
    )
    sae.b_dec.normal_(std=0.05)
    seen = residuals - residuals.mean(-1, keepdim=True) if options.get("centered") else residuals
    # Rounded, since its last bits depend on the CPU, and the weights' digest seeds every draw.
    cut = (sae.process_sae_in(seen) @ sae.W_enc).quantile(0.94, dim=0).bfloat16().float()
    if architecture == "gated":
        sae.b_gate.copy_(-cut)
        sae.r_mag.normal_(std=0.3)
        sae.b_mag.copy_(-0.5 * cut * sae.r_mag.exp())
    elif architecture == "jumprelu":
        sae.b_enc.copy_(0.3 - cut)
        sae.threshold.fill_(0.3)
    else:
        sae.b_enc.copy_((0.5 if architecture == "topk" else 0) - cut)
    sae.save_model(folder)
    return SAE.load_from_disk(folder).requires_grad_(False)
