"""A behaviour's one split into halves. It follows from the examples alone, so no seed or order moves it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from mistudio_mcp.behaviors.schemas import LEAST_TO_SPLIT, Behavior, Item
from mistudio_mcp.graph.evidence import MIN_PROMPTS
from mistudio_mcp.schema import digest


@dataclass(frozen=True)
class Split:
    """Each half is a list of groups, in an order that is as good as random. A group holds examples that say the same: a
    prompt and its mirror image, or one prompt with several counterfactuals."""

    fitting: list[list[int]]
    heldout: list[list[int]]

    @classmethod
    def of(cls, behavior: Behavior) -> "Split":
        """With too few examples, none is held out."""
        groups, first = DisjointSet(range(len(behavior.items))), dict[str, int]()
        pairs = [digest(sorted([item.prompt, item.counterfactual or item.prompt])) for item in behavior.items]
        for number, (item, pair) in enumerate(zip(behavior.items, pairs, strict=True)):
            for key in (pair, digest(item.prompt)):
                groups.merge(number, first.setdefault(key, number))
        content = [(pair, item.prompt, item.answers) for pair, item in zip(pairs, behavior.items, strict=True)]
        ordered = [sorted(group, key=content.__getitem__) for group in groups.subsets()]
        ordered.sort(key=lambda group: content[group[0]])
        is_enough = len(behavior.items) >= LEAST_TO_SPLIT and len(ordered) >= 2 * MIN_PROMPTS
        cut = (len(ordered) + 1) // 2 if is_enough else len(ordered)
        return cls(ordered[:cut], ordered[cut:])


def examples_in(groups: list[list[int]]) -> list[int]:
    return [number for group in groups for number in group]


def heldout_sample(behavior: Behavior, n: int, rng: np.random.Generator, fitted: Sequence[Item] = ()) -> Behavior:
    """At most one example of each group, since a test takes its examples to be independent. A trace of another
    behaviour, with another split, may have `fitted` some of them."""
    prompts = {tuple(item.prompt) for item in fitted}
    mirrors = {(tuple(item.counterfactual or ()), tuple(item.prompt)) for item in fitted}

    def is_spent(item: Item) -> bool:
        return tuple(item.prompt) in prompts or (tuple(item.prompt), tuple(item.counterfactual or ())) in mirrors

    groups = [own for own in Split.of(behavior).heldout if not any(is_spent(behavior.items[at]) for at in own)]
    return behavior.subset([int(rng.choice(groups[number])) for number in rng.permutation(len(groups))[:n]])
