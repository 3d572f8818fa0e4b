"""The built-in behaviours, generated for the model's own tokenizer.

The tasks are those of Wang et al. (arXiv 2211.00593), Hanna et al. (arXiv 2305.00586), Olsson et al.
(arXiv 2209.11895) and Linzen et al. (arXiv 1611.01368). The wording is ours.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np

from mistudio_mcp.assets.models.lexicon import Lexicon
from mistudio_mcp.behaviors.schemas import Builtin, Item
from mistudio_mcp.behaviors.tokens import continuation
from mistudio_mcp.cancellation import checking
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Metric

ATTEMPTS_PER_EXAMPLE = 30

_NAMES = (
    "Adam Alan Alice Amy Andrew Anna Ben Brian Carl Chris Dan David Emily Emma Eric Frank George Henry Jack James "
    "Jane Jason Jim Joe John Kate Kevin Laura Lisa Mark Martin Mary Matt Mike Paul Peter Rachel Robert Ryan Sam "
    "Sarah Scott Simon Steve Susan Tim Tom"
)
_PLACES = "market station library park office harbor museum beach"
_THINGS = "book key letter ticket coat map pen bag"
_IOI = (
    "After {first} and {second} reached the {place}, {giver} handed the {thing} to",
    "While {first} and {second} were waiting at the {place}, {giver} passed a {thing} to",
    "That morning, {first} and {second} met near the {place}. {giver} offered a {thing} to",
)
_MORE_IOI = (
    "When {first} and {second} got to the {place}, {giver} gave the {thing} to",
    "Once {first} and {second} had left the {place}, {giver} sent a {thing} to",
    "Later, {first} and {second} stopped by the {place}, and {giver} showed the {thing} to",
)
_PEOPLE = (
    "teacher doctor farmer pilot author driver student officer manager singer lawyer artist soldier worker girl boy"
)
_OBJECTS = "car tree window table building truck wall door"
_PREPOSITIONS = "near behind beside by"
_VERBS = (("is", "are"), ("was", "were"), ("has", "have"))
_EVENTS = "siege dispute reign voyage famine alliance expedition feud"
_SPANS = ("The {event} ran from {start} to", "The {event} went on from the year {start} until the year")
_LIST_WORDS = 10
_COMMON_TOKENS = 12_000


def generate(builtin: Builtin, lexicon: Lexicon, n: int, seed: int) -> list[Item]:
    """Distinct examples."""
    drafts = BUILTINS[builtin][0](lexicon, np.random.default_rng(seed))
    items: dict[tuple[int, ...], Item] = {}
    for _, item in checking(zip(range(ATTEMPTS_PER_EXAMPLE * max(n, 10)), drafts, strict=False)):
        if item and lexicon.unknown_id not in item.prompt:
            items.setdefault(tuple(item.prompt), item)
        if len(items) == n:
            return list(items.values())
    raise Refusal(
        f"With this model's tokenizer, {builtin} gives {len(items)} distinct examples, and {n} were asked for. "
        "Lower n_examples, or give your own `examples`."
    )


def _single_tokens(lexicon: Lexicon, words: list[str]) -> dict[str, list[int]]:
    tokenized = ((word, continuation(lexicon.encode, "to", f" {word}")) for word in words)
    return {word: ids for word, ids in tokenized if ids and len(ids) == 1 and ids[0] != lexicon.unknown_id}


def _ioi(lexicon: Lexicon, rng: np.random.Generator, flips: bool = False) -> Iterator[Item | None]:
    """The counterfactual has three new names, or with `flips` the other name as the giver. Each template comes in both
    name orders."""
    names, templates = _single_tokens(lexicon, _NAMES.split()), _IOI + _MORE_IOI * flips
    places, things = (list(_single_tokens(lexicon, words.split())) or words.split() for words in (_PLACES, _THINGS))
    for number in count() if len(names) >= 5 else ():
        receiver, giver, *others = rng.choice(list(names), 5, replace=False)
        first, second = (receiver, giver) if number % 2 else (giver, receiver)
        template, setting = number // 2 % len(templates), {"place": rng.choice(places), "thing": rng.choice(things)}
        prompt, counterfactual = (
            lexicon.encode(templates[template].format(first=a, second=b, giver=c, **setting))
            for a, b, c in ((first, second, giver), (first, second, receiver) if flips else others)
        )
        answers, distractors = [names[receiver]], [names[giver]]
        mentions = _places(prompt, names[giver])
        spans = {"IO": _places(prompt, names[receiver]), "S1": mentions[:1], "S2": mentions[1:]}
        yield Item(
            prompt=prompt,
            answers=answers,
            distractors=distractors,
            counterfactual=counterfactual,
            template=template,
            spans=spans,
        )


def _places(prompt: list[int], word: list[int]) -> list[int]:
    return [position for position, token in enumerate(prompt) if token in word]


def _agreement(lexicon: Lexicon, rng: np.random.Generator) -> Iterator[Item | None]:
    """A verb agrees with its subject across a phrase, whose noun has either number. The counterfactual has the subject
    in the other number."""
    verbs = _single_tokens(lexicon, [verb for forms in _VERBS for verb in forms])
    nouns = _single_tokens(lexicon, [noun + ending for noun in f"{_PEOPLE} {_OBJECTS}".split() for ending in ("", "s")])
    people, things = ([n for n in words.split() if n in nouns and f"{n}s" in nouns] for words in (_PEOPLE, _OBJECTS))
    pairs = [forms for forms in _VERBS if all(verb in verbs for verb in forms)]
    for number in count() if people and things and pairs else ():
        person, is_plural, forms = rng.choice(people), number % 2, pairs[rng.integers(len(pairs))]
        attractor, preposition = rng.choice(things) + "s" * (number // 2 % 2), rng.choice(_PREPOSITIONS.split())
        subject, other = person + "s" * is_plural, person + "s" * (1 - is_plural)
        prompt, counterfactual = (
            lexicon.encode(f"The {own} {preposition} the {attractor}") for own in (subject, other)
        )
        yield Item(
            prompt=prompt,
            answers=[verbs[forms[is_plural]]],
            distractors=[verbs[forms[1 - is_plural]]],
            counterfactual=counterfactual,
            spans={"subject": _places(prompt, nouns[subject])},
        )


def _greater_than(lexicon: Lexicon, rng: np.random.Generator) -> Iterator[Item | None]:
    """Every later year of the century is right, and every other one wrong. The counterfactual starts in year 01.
    Years that the tokenizer does not split after the century are left out."""
    endings = {
        century: {
            year: ids for year in range(100) if (ids := continuation(lexicon.encode, f"to {century}", f"{year:02d}"))
        }
        for century in range(11, 18)
    }
    for number in count():
        century, year, template = int(rng.choice(list(endings))), int(rng.integers(10, 90)), number % len(_SPANS)
        years, event = endings[century], rng.choice(_EVENTS.split())
        prompt, counterfactual = (
            lexicon.encode(f"{_SPANS[template].format(event=event, start=f'{century}{start:02d}')} {century}")
            for start in (year, 1)
        )
        later, others = ([ids for end, ids in years.items() if (end > year) == side] for side in (True, False))
        usable = later and others and year in years and len(prompt) == len(counterfactual)
        yield (
            Item(prompt=prompt, answers=later, distractors=others, counterfactual=counterfactual, template=template)
            if usable
            else None
        )


def _induction(lexicon: Lexicon, rng: np.random.Generator) -> Iterator[Item | None]:
    """A list of random words, then its first half again. The distractor is a later word of the list.
    In the counterfactual the first list has other words."""
    words = [n for n, token in enumerate(lexicon.vocabulary[:_COMMON_TOKENS]) if re.fullmatch(r" [a-z]\w{2,}", token)]
    half = _LIST_WORDS // 2
    while len(words) >= 2 * _LIST_WORDS:
        listed, unrelated = rng.choice(words, (2, _LIST_WORDS), replace=False).tolist()
        yield Item(
            prompt=listed + listed[:half],
            answers=[[listed[half]]],
            distractors=[[listed[rng.integers(half + 2, _LIST_WORDS)]]],
            counterfactual=unrelated + listed[:half],
            spans={"match": [half - 1], "answer": [half]},
        )


BUILTINS: dict[Builtin, tuple[Callable[[Lexicon, np.random.Generator], Iterator[Item | None]], Metric]] = {
    "ioi": (_ioi, "logit_diff"),
    "ioi_flip": (partial(_ioi, flips=True), "logit_diff"),
    "agreement": (_agreement, "logit_diff"),
    "greater_than": (_greater_than, "prob_diff"),
    "induction": (_induction, "logit_diff"),
}
