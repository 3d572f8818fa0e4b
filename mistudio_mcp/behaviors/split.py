"""A behaviour's one split into halves. It follows from the examples alone, so no seed or order moves it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
        items, ordered = behavior.items, _groups(behavior.items)
        if len(items) < LEAST_TO_SPLIT or len(ordered) < 2 * MIN_PROMPTS:
            return cls(ordered, [])
        cut = (len(ordered) + 1) // 2
        fitted = {_pair(items[number]) for number in examples_in(ordered[:cut])}
        heldout = ([number for number in group if _pair(items[number]) not in fitted] for group in ordered[cut:])
        return cls(ordered[:cut], list(filter(None, heldout)))


def _pair(item: Item) -> str:
    """The same for its mirror image."""
    return digest(sorted([item.prompt, item.counterfactual or item.prompt]))


def _groups(items: Sequence[Item]) -> list[list[int]]:
    """Where prompts have several counterfactuals, mirror images would chain them all into one group. Those go by their
    prompts alone, and an example whose mirror image is fitted is in neither half."""
    pairs, pairs_of = list(map(_pair, items)), defaultdict(set)
    for item, pair in zip(items, pairs, strict=True):
        pairs_of[tuple(item.prompt)].add(pair)
    groups = defaultdict(list)
    for number in sorted(range(len(items)), key=lambda n: (pairs[n], items[n].prompt, items[n].answers)):
        prompt = items[number].prompt
        groups[pairs[number] if len(pairs_of[tuple(prompt)]) == 1 else digest(prompt)].append(number)
    return [groups[key] for key in sorted(groups)]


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
