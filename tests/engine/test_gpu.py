"""Every stage on CUDA against the CPU. Run with `pytest -m gpu`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.runner import Runner
from tests.support import planted
from tests.support.agent import in_process
from tests.support.paths import clean_outputs
from tests.support.pipeline import leaves, run_every_job
from tests.support.planted import PROMPTS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="No CUDA device.")]


def figures(home, files, device):
    found = []
    with in_process(home, files.root, device=device) as agent:

        def job(tool, **arguments):
            result = agent.job(tool, **arguments)
            if tool != "train_sae":  # Its random numbers depend on the device.
                found.append((tool, [leaf for leaf in leaves(result) if not isinstance(leaf, str)]))
            return result

        run_every_job(agent, files, job)
    return found


def test_every_job_agrees_with_the_cpu(tmp_path, files):
    for (tool, expected), (_, found) in zip(*(figures(tmp_path / d, files, d) for d in ("cpu", "cuda")), strict=True):
        assert found == pytest.approx(expected, rel=1e-2, abs=1e-3), tool


@pytest.mark.parametrize("family", planted.FAMILIES)
@pytest.mark.parametrize("last_block", [0, 1])
def test_blocks_spread_over_devices_give_the_same_residuals(tmp_path, family, last_block):
    if last_block == 1 and torch.cuda.device_count() < 2:
        pytest.skip("One card.")
    folder = planted.save_random_model(tmp_path, family)
    on_cpu = LanguageModel(folder, "float32", torch.device("cpu"))
    device_map = {"": 0, f"{on_cpu.blocks_path}.3": last_block, on_cpu._bridge.ln_final.name: last_block}
    spread = LanguageModel(folder, "float32", torch.device("cuda:0"), device_map)
    for expected, found in zip(*(clean_outputs(Runner(model), PROMPTS, 3) for model in (on_cpu, spread)), strict=True):
        assert torch.allclose(found.cpu(), expected, atol=1e-3)
    assert torch.allclose(spread.unembedding().cpu(), on_cpu.unembedding(), atol=1e-3)


def test_a_model_saved_in_bfloat16_runs_in_it(tmp_path, data):
    folder = planted.save_random_model(data / "model", "llama")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(data / "half")
    planted.save_tokenizer(data / "half")
    with in_process(tmp_path / "home", data, device="cuda") as agent:
        dtypes = [agent.job("register_model", source=str(data / name))["dtype"] for name in ("model", "half")]
    assert dtypes == ["float32", "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float32"]
