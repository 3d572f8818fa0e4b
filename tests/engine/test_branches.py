"""Branches, which share a trunk and rows, against a whole prompt each."""

import numpy as np
import pytest
import torch
import transformers as hf

from mistudio_mcp.engine import branches
from mistudio_mcp.engine.branches import Stem, Trunk, can_share_rows
from mistudio_mcp.engine.edits import Edit
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.graph.sites import EMBEDDINGS, Site
from tests.support import families, planted

LENGTH = 20
OTHERS = {
    "mistral": lambda: hf.MistralConfig(**planted.MODERN, num_key_value_heads=1, sliding_window=6),
    "sequential-neox": lambda: hf.GPTNeoXConfig(**planted.MODERN, use_parallel_residual=False),
    "bloom": lambda: hf.BloomConfig(hidden_size=planted.RANDOM_WIDTH, n_layer=4, n_head=2),
    "gpt-neo": lambda: hf.GPTNeoConfig(
        hidden_size=planted.RANDOM_WIDTH,
        num_layers=4,
        num_heads=2,
        attention_types=[[["global", "local"], 2]],
        window_size=6,
        initializer_range=0.2,
    ),
}
ROUTES = [
    (Site(0), Site(1)),
    (Site(0), Site(3)),
    (EMBEDDINGS, Site(1, "mlp_out")),
    (Site(1, "mlp_out"), Site(3, "z")),
    (Site(2, "z"), Site(2)),
]


def random_stems(rng, n_rows):
    def positions():
        return sorted(rng.choice(LENGTH, rng.integers(1, 4), replace=False).tolist())

    drawn = [(positions(), positions()) for _ in range(6)]
    return [
        Stem(int(rng.integers(n_rows)), edited, read if number % 2 else edited, int(rng.integers(1, 7)))
        for number, (edited, read) in enumerate(drawn)
    ]


@torch.no_grad()
@pytest.mark.parametrize("family", [*families.CONFIGS, *OTHERS])
def test_branches_equal_whole_passes(tmp_path, monkeypatch, family):
    monkeypatch.setattr(branches, "ROW_TOKENS", 12)
    monkeypatch.setattr(families, "CONFIGS", families.CONFIGS | OTHERS)
    model = LanguageModel(families.save_family(tmp_path, family), "float32", torch.device("cpu"))
    runner, rng = Runner(model), np.random.default_rng(0)
    runner.batch_tokens, tokens = 100, torch.tensor(rng.integers(3, 300, (3, LENGTH)))
    shares_rows = can_share_rows(runner, LENGTH)
    assert shares_rows == (not family.startswith(("qwen3.5", "bloom", "gpt-neo")))
    trunk = Trunk(runner, tokens, ROUTES, [], shares_rows)
    for up, down in ROUTES:
        stems = random_stems(rng, len(tokens))
        changes = torch.randn(sum(stem.n_branches for stem in stems), LENGTH, model.width_at(up))

        def edits(batch, up=up, changes=changes):
            return [Edit(up, batch.is_edited, "add", changes[batch.branch, batch.position])]

        by_branch = [stem for stem in stems for _ in range(stem.n_branches)]
        is_edited = torch.tensor([[at in stem.edited for at in range(LENGTH)] for stem in by_branch])
        whole = model.run(tokens[[stem.row for stem in by_branch]], down, {up: (changes * is_edited[..., None]).add})
        expected = [output[stem.read] for stem, output in zip(by_branch, whole, strict=True)]
        found = trunk.branch((up, down), stems, edits, lambda _, read: read)
        assert torch.allclose(found, torch.cat(expected), atol=2e-4), (up, down)
