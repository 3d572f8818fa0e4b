"""A random model with two SAEs that detect the same features, so that each feeds its namesake."""

import torch

from tests.support import planted
from tests.support.agent import in_process
from tests.support.obvious import PlainModel


def home_of_namesakes(root):
    """With 240 features, the unrelated ones run out."""
    folder, texts = planted.save_random_model(root / "model", "neox"), planted.corpus(200)
    model = PlainModel(folder)
    clean = [model.residuals([0, *map(planted.VOCABULARY.index, text.split())]) for text in texts[:60]]
    for layer in (1, 2):
        rows = torch.cat([layers[layer][1:] for layers in clean])
        planted.save_random_sae(root / f"sae{layer}", layer, "standard", rows, n_features=240, seed=0)
    with in_process(root / "home", root) as agent:
        request = agent.register(folder, [root / "sae1", root / "sae2"], texts)
        run_id = agent.discover(agent.capture(request, min_variance_explained=0))
        agent.job("run_attribution_pass", run_id=run_id, k=250)
    return root / "home"
