"""A tiny random model of each family, saved as its publisher saves it."""

import numpy as np
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

from tests.support import planted

WORDS = [first + second for first in "bdfgklmnprst" for second in "aeiou"]
VOCABULARY_SIZE = 400
CHAT = (
    "<bos>{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<sep>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_COMMON = {**planted.MODERN, "pad_token_id": 1}
_GROUPED = {**_COMMON, "num_attention_heads": 4, "num_key_value_heads": 2}
_WIDE_HEADS = {**_GROUPED, "head_dim": 16}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = {**_WIDE_HEADS, **_SLIDING, "query_pre_attn_scalar": 16}
_QWEN_3_5 = {
    **_WIDE_HEADS,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16}

CONFIGS = {
    **planted.FAMILIES,
    "qwen2": lambda: hf.Qwen2Config(**_GROUPED),
    "qwen3": lambda: hf.Qwen3Config(**_WIDE_HEADS),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(**_QWEN_3_5),
    "qwen3.5-multimodal": lambda: hf.Qwen3_5Config(
        text_config=_QWEN_3_5,
        vision_config={**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": planted.RANDOM_WIDTH},
    ),
    "gemma2": lambda: hf.Gemma2Config(**_GEMMA, final_logit_softcapping=3.0),
    "gemma3": lambda: hf.Gemma3TextConfig(**_GEMMA),
    "gemma3-multimodal": lambda: hf.Gemma3Config(
        text_config=_GEMMA,
        vision_config={**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    ),
    "olmo2": lambda: hf.Olmo2Config(**_GROUPED),
    "olmo3": lambda: hf.Olmo3Config(**_GROUPED, **_SLIDING),
    "phi": lambda: hf.PhiConfig(**_COMMON),
    "phi3": lambda: hf.Phi3Config(**_GROUPED),
    "granite": lambda: hf.GraniteConfig(**_GROUPED, residual_multiplier=0.5, embedding_multiplier=3, logits_scaling=2),
    "mixtral": lambda: hf.MixtralConfig(**_GROUPED, num_local_experts=4),
}


def save_byte_tokenizer(folder, **options):
    """Qwen's tokenizer class takes no other kind. Each of WORDS is one token."""
    trained = ByteLevelBPETokenizer()
    texts = [*WORDS, *(f" {word}" for word in WORDS)] * 2
    trained.train_from_iterator(texts, VOCABULARY_SIZE, special_tokens=["<bos>", "<unk>", "<sep>"], show_progress=False)
    special = {"bos_token": "<bos>", "eos_token": "<sep>", "unk_token": "<unk>", "pad_token": "<unk>"}
    hf.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **special, **options).save_pretrained(folder)


@torch.no_grad()
def save_family(folder, family):
    """Norms' gains and biases are random too: as initialised, they would hide a reading on their wrong side."""
    torch.manual_seed(0)
    kind = hf.AutoModelForImageTextToText if family.endswith("multimodal") else hf.AutoModelForCausalLM
    config = CONFIGS[family]()
    config.get_text_config().vocab_size = VOCABULARY_SIZE
    model = kind.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    return folder


def texts(n, seed, lengths):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(*lengths))) for _ in range(n)]
