"""For a fork server: what each child would otherwise import, or go through when it collects garbage."""

import gc
from importlib import import_module

from mistudio_mcp import registry

gc.disable()
for name in (
    *(f"mistudio_mcp.{kind.run.partition(':')[0]}" for kind in registry.JOBS.values()),
    "mistudio_mcp.capture.remote",
    "mistudio_mcp.discovery.mining.run",
    "mistudio_mcp.engine.residents",
    "tests.support.servers",
    "mistudio_mcp.server.tools",
    "distributed",
    "matplotlib.figure",
    "transformers.models.gpt2.modeling_gpt2",
):
    import_module(name)
gc.freeze()
gc.enable()
