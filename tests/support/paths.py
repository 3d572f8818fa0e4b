"""Path patches by the runner and by plain hooks, side by side."""

import torch

from mistudio_mcp.engine.edits import Edit
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.graph.nodes import parse_node
from mistudio_mcp.graph.sites import Site
from tests.support.obvious import PlainModel, PlainPaths, PlainWrites


def named(name):
    return parse_node(name, None, None)


def patched_paths(folder, prompts, donors, paths, first_token=1):
    """Per path, the change of the last logits: the runner's, and that of plain hooks."""
    model, plain = LanguageModel(folder, "float32", torch.device("cpu")), PlainModel(folder)
    runner, writes, last = Runner(model), PlainWrites(plain), model.last_site.layer
    where = (torch.arange(len(prompts[0])) >= first_token).expand(len(prompts), -1)
    sources = [named(source) for source, _, _ in paths]
    batches = list(runner.scan(Prompts(donors, last), sources, lambda _, seen: seen))
    values = {source: torch.cat([batch[source] for batch in batches]) for source in sources}
    variants = [
        [Edit(named(source), where, "replace", values[named(source)], model.inlet(named(reader), port))]
        for source, reader, port in paths
    ]
    ours = torch.zeros(1 + len(paths), len(prompts), writes.logits(prompts).shape[-1])

    def note(batch, number, read):
        ours[number, batch.indices] = model.logits(read)

    runner.sweep(Prompts(prompts, last, [[len(prompt) - 1] for prompt in prompts]), [(), *variants], note)
    expected = []
    for source, reader, port in paths:
        change = (writes.written(donors, source) - writes.written(prompts, source)) * where[..., None]
        expected.append(PlainPaths(plain).logits(prompts, reader, port, change) - writes.logits(prompts))
    return ours[1:] - ours[0], torch.stack(expected)


def clean_outputs(runner, rows, layer):
    return [start.output for start in runner.starts(rows, Site(layer))]
