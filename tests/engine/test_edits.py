"""Paths, and how edits compose, against plain hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mistudio_mcp.engine import runner as runner_module
from mistudio_mcp.engine.edits import Edit, Editor
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.nodes import Dictionary, Node
from mistudio_mcp.graph.sites import Site
from tests.support import families, planted
from tests.support.obvious import PlainModel
from tests.support.paths import named, patched_paths

CPU = torch.device("cpu")
PATHS = [
    *(("head:0.1", "head:2.1", port) for port in "qkv"),
    *(("mlp:1", "head:3.0", port) for port in "qkv"),
    ("head:0.0", "mlp:2", None),
    ("mlp:0", "mlp:3", None),
    ("head:1.1", "output", None),
    ("head:3.0", "output", None),
    ("mlp:3", "output", None),
]
ROWS, DONORS = np.random.default_rng(0).integers(3, 60, (2, 3, 12)).tolist()


@pytest.mark.parametrize("family", ["gpt2", "neox", "phi", "llama", "qwen3", "gemma2", "olmo2"])
@pytest.mark.parametrize(("batch_tokens", "first_token"), [(2048, 0), (30, 4), (2048, 4)])
def test_a_path_patch_equals_plain_hooks(tmp_path, monkeypatch, family, batch_tokens, first_token):
    """Parallel blocks, shared keys and values, norms on queries, and norms after the attention are among these."""
    monkeypatch.setitem(runner_module.BATCH_TOKENS, "cpu", batch_tokens)
    paths = [*PATHS, *[(f"head:{n}.0", f"mlp:{n}", None) for n in (1, 3)] * (family not in ("neox", "phi"))]
    ours, expected = patched_paths(families.save_family(tmp_path / family, family), ROWS, DONORS, paths, first_token)
    assert (expected.abs().amax((1, 2)) > 1e-3).all()
    assert torch.allclose(ours, expected, atol=5e-5)


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    folder = planted.save_random_model(tmp_path_factory.mktemp("neox"), "neox")
    return LanguageModel(folder, "float32", CPU), PlainModel(folder)


@pytest.mark.parametrize(("source", "reader", "port"), [("head:1.0", "mlp:1", None), ("mlp:2", "head:2.0", "q")])
def test_a_path_that_the_model_lacks_is_refused(neox, source, reader, port):
    edit = Edit(named(source), torch.ones(1, 12), "scale", torch.zeros(1), neox[0].inlet(named(reader), port))
    with pytest.raises(Refusal, match="No path"):
        Runner(neox[0]).read(Prompts(ROWS[:1], 3, [[11]]), [[edit]])


def test_all_paths_from_a_node_together_are_its_plain_ablation(neox):
    model, source = neox[0], named("neuron:1.5")
    readers = [(f"head:{layer}.{n}", port) for layer in (2, 3) for n in (0, 1) for port in "qkv"]
    inlets = [
        model.inlet(named(name), port) for name, port in [*readers, ("mlp:2", None), ("mlp:3", None), ("output", None)]
    ]
    plain = Edit(source, torch.ones(1, 12), "replace", torch.full((1,), 3.0))
    clean, whole, by_paths = Runner(model).read(
        Prompts(ROWS[:1], 3, [[11]]), [[plain], [replace(plain, into=i) for i in inlets]]
    )
    assert (whole - clean).abs().max() > 0.1
    assert torch.allclose(by_paths, whole, atol=1e-4)


@pytest.mark.parametrize("layer", [1, 3])
def test_a_neuron_is_edited_as_a_plain_hook_would(neox, layer):
    (model, plain), node = neox, named(f"neuron:{layer}.5")
    _, edited = Runner(model).read(
        Prompts(ROWS[:1], 3, [[7]]), [[Edit(node, torch.ones(1, 12), "replace", torch.ones(1))]]
    )
    projection = plain.blocks[layer].mlp.dense_4h_to_h
    with projection.register_forward_pre_hook(lambda _m, inputs: inputs[0].index_fill(-1, torch.tensor([5]), 1)):
        assert torch.allclose(edited[0], plain.residuals(ROWS[0])[3][7], atol=1e-4)


def test_a_direction_that_two_saes_or_two_nodes_hold_is_removed_once(files, tmp_path):
    model = LanguageModel(files.model, "float32", CPU)
    folders = {"a": files.saes[0], "b": planted.save_planted_sae(tmp_path, 0, gain=2)}
    saes = {Dictionary(name, name, Site(0)): SaeAdapter.load(folder, False, CPU) for name, folder in folders.items()}
    (first, second), prompt = saes, Prompts([[0, planted.VOCABULARY.index("w0c")]], 0, [[1]])

    def left(*nodes):
        edits = [Edit(node, torch.ones(1, 2), "replace", torch.zeros(1)) for node in nodes]
        return float(Runner(model, saes).read(prompt, [edits])[1, 0] @ planted.directions()[0])

    assert left(first.feature(1)) == pytest.approx(2, abs=1e-4)
    for nodes in ([first.feature(0), second.feature(0)], [first.cluster("c", [0, 1]), first.feature(0)]):
        assert [left(*nodes), left(*reversed(nodes))] == pytest.approx([0, 0], abs=1e-4)


def test_without_its_features_and_its_error_nothing_is_left_of_the_stream(files):
    sae, rows = Dictionary("a", "a", Site(0)), [[0, *map(planted.VOCABULARY.index, ("w0c", f"w{planted.DECOYS[0]}c"))]]
    runner = Runner(LanguageModel(files.model, "float32", CPU), {sae: SaeAdapter.load(files.saes[0], False, CPU)})
    features, error = (Edit(t, torch.ones(1, 3), "scale", torch.zeros(1)) for t in (sae, Node("error", 0, (), sae)))
    norms = runner.read(Prompts(rows, 0, [[2]]), [[features], [error], [features, error]]).norm(dim=-1)[:, 0]
    assert norms.tolist() == pytest.approx([8**0.5, 2, 2, 0], abs=1e-4)


def test_any_variants_in_any_batches_equal_one_plain_pass_each(neox):
    model, generator = neox[0], torch.Generator().manual_seed(0)
    prompts = Prompts([row[:n] for row, n in zip(ROWS, (12, 7, 9), strict=True)], 3, [[8, 11], [6], [8]])
    targets = [*map(named, ("embed", "head:0.1", "mlp:1", "head:1.0", "neuron:2.3", "mlp:3")), Site(1), Site(3)]
    edits = [
        Edit(target, (torch.arange(12) >= 2 + n % 4).expand(3, -1), "add", torch.randn(1, generator=generator))
        for n, target in enumerate(targets)
    ]

    @given(
        st.lists(st.lists(st.sampled_from(edits), unique=True, max_size=4), min_size=1, max_size=9),
        st.sampled_from([12, 40, 100, 2048]),
    )
    def check(variants, batch_tokens):
        runner, seen = Runner(model), {}
        runner.batch_tokens = batch_tokens
        runner.sweep(prompts, variants, lambda batch, number, read: seen.update({(tuple(batch.indices), number): read}))
        assert sum(len(indices) for indices, _ in seen) == 3 * len(variants)
        for (indices, number), read in seen.items():
            batch = prompts.batch(list(indices), CPU)
            hooks = Editor(runner.coordinates, batch.rows, slice(batch.tokens.shape[1])).hooks([variants[number]])
            assert torch.allclose(read, model.run(batch.tokens, 3, hooks)[batch.cells], atol=1e-4)

    check()


def test_variants_share_the_blocks_on_which_they_agree_and_small_ones_share_a_batch(neox):
    model, shapes = neox[0], []
    first, *last = (
        Edit(named(name), torch.ones(3, 12), "scale", torch.zeros(1)) for name in ("mlp:0", "head:3.0", "head:3.1")
    )
    prompts, runner = Prompts(ROWS, 3, [[11]] * 3), Runner(model)

    def passes_of_block_1(variants):
        shapes.clear()
        with model.blocks[1].mlp.register_forward_hook(lambda _m, _i, output: shapes.append(len(output))):
            runner.sweep(prompts, variants, lambda *_: None)
        return shapes

    runner.batch_tokens = 40
    assert passes_of_block_1([[first], [first, last[0]], [first, last[1]], [first, *last]]) == [3]
    runner.batch_tokens = 2048
    assert passes_of_block_1([[replace(first)] for _ in range(5)]) == [15]
