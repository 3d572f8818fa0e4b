"""Mining every pair of units on different layers.

1. A pair is eligible if each unit fires at least `s_min` times. Shifts don't change that.
2. It is supported if they fire together that often, in at least 5 documents with different contexts.
3. Supported pairs get an approximate p-value; the others count as tests with p = 1.
4. Benjamini-Hochberg (1995) runs over all eligible pairs.
5. The survivors with the highest PMI get exact p-values, and 4 repeats until all of those are exact.
6. Every survivor is tested again on the held-out partition, under that partition's own null.

Across positions a pair has two views and two nulls (see mediation.py). It gets the larger p-value, and its support
and PMI from the first view.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from mistudio_mcp.cancellation import checking, checkpoint
from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.discovery.mining import mediation
from mistudio_mcp.discovery.mining.counting import (
    Pairs,
    Text,
    count_pairs,
    expected_from_token_identity,
    supported_pairs,
)
from mistudio_mcp.discovery.mining.moments import shift_moments
from mistudio_mcp.discovery.mining.null import approximate_p, exact_p, shifted_counts
from mistudio_mcp.schema import Array, Progress

MIN_DOCUMENTS = 5
MIN_HELDOUT_DOCUMENTS = 2
REPLICATION_P = 0.01
LEAST_EXACT = 2000
AUDITED_PAIRS = 200

Table = dict[str, Array]
"""Columns with one row a pair."""


@dataclass(frozen=True)
class Partition:
    text: Text
    saes: Mapping[int, Firings]
    """By number, in the order of their sites."""
    links: Callable[[int, int], tuple[Array, Array]] | None = None
    """For mining across positions: the keys and the queries that the heads between two SAEs link."""
    unconnected: Collection[tuple[int, int]] = ()

    def view(
        self, up_sae: int, down_sae: int, at_keys: bool = False, pairs: Pairs | None = None
    ) -> tuple[Firings, Firings]:
        """With `pairs`, it is right for their units alone."""
        checkpoint()
        up, down = self.saes[up_sae], self.saes[down_sae]
        if self.links is None:
            return up, down
        if at_keys:
            return up, mediation.at_keys(down, *self.links(up_sae, down_sae), pairs.down if pairs else None)
        return mediation.at_queries(up, *self.links(up_sae, down_sae), pairs.up if pairs else None), down


@dataclass(frozen=True)
class MiningOptions:
    s_min: int = 20
    fdr_q: float = 0.05
    max_candidates: int = 2000
    null_shuffles: int = 100
    seeds: Mapping[int, Array] | None = None
    """Per SAE, a mask of units. With seeds, only pairs that include one are tested."""


@dataclass(frozen=True)
class Audit:
    """Real shifts of sampled pairs against the analytic null."""

    pairs: int
    mean_ratio: float
    variance_ratio: float | None
    false_positive_rate: float


@dataclass
class Findings:
    survivors: Table
    """By descending PMI."""
    n_eligible: int
    n_supported: int
    n_dropped_by_exact_p: int
    audit: Audit | None
    eligible_units: dict[int, int] = field(default_factory=dict)


def mine(discovery: Partition, options: MiningOptions, progress: Progress = lambda _: None) -> Findings:
    sae_pairs = [saes for saes in combinations(discovery.saes, 2) if saes not in discovery.unconnected]
    parts, samples, n_eligible, n_supported, rng = [], [], 0, 0, np.random.default_rng(0)
    for number, saes in enumerate(sae_pairs):
        part, eligible = _test_between(discovery, saes, options, _within(progress, number, len(sae_pairs)))
        n_eligible, n_supported = n_eligible + eligible, n_supported + (n := len(part["up"]))
        samples.append(_rows(part, rng.choice(n, min(n, AUDITED_PAIRS), replace=False)))
        _keep(part, np.flatnonzero(part["p_value"] <= options.fdr_q))  # No correction lowers a p-value.
        parts.append(part)
    audit, table = _audit(discovery, _joined(samples), options.null_shuffles), _joined(parts)
    # A pair that misses the correction now has no bearing on those that survive it in the end.
    _keep(table, np.flatnonzero(benjamini_hochberg(table["p_value"], n_eligible) <= options.fdr_q))
    if discovery.links:
        _take_larger_p(
            table["p_value"], np.arange(len(table["up"])), discovery, table, lambda: progress(0.87), exact=False
        )

    _keep(table, np.lexsort((-table["support"], -table["pmi"])))
    table["q_value"] = benjamini_hochberg(table["p_value"], n_eligible)
    n_approximate = int((table["q_value"] <= options.fdr_q).sum())
    table["p_is_exact"] = np.zeros(len(table["up"]), bool)
    while True:
        survivors = np.flatnonzero(table["q_value"] <= options.fdr_q)
        shortlist = survivors[: max(LEAST_EXACT, options.max_candidates)]
        if table["p_is_exact"][shortlist].all():
            break
        # A margin beyond the shortlist saves a round for each few that drop out.
        pending = survivors[: len(shortlist) * 11 // 10]
        pending = pending[~table["p_is_exact"][pending]]
        table["p_value"][pending] = _exact(discovery, _rows(table, pending), "support", lambda: progress(0.9))
        _take_larger_p(table["p_value"], pending, discovery, table, lambda: progress(0.9), exact=True)
        table["p_is_exact"][pending] = True
        table["q_value"] = benjamini_hochberg(table["p_value"], n_eligible)

    _keep(table, survivors)
    table["token_adjusted_pmi"] = np.empty(len(survivors), np.float32)
    for rows, up, down, pairs in _by_saes(discovery, table):
        expected = expected_from_token_identity(discovery.text, up, down, pairs)
        table["token_adjusted_pmi"][rows] = np.log(table["support"][rows] / expected)
        progress(0.95)
    eligible_units = {n: int((side.counts >= options.s_min).sum()) for n, side in discovery.saes.items()}
    return Findings(table, n_eligible, n_supported, max(0, n_approximate - len(survivors)), audit, eligible_units)


def replicate(heldout: Partition, survivors: Table, progress: Progress = lambda _: None) -> Table:
    """Columns that say how each survivor fares on the held-out partition."""
    n = len(survivors["up"])
    support, documents, p = np.zeros(n, np.int32), np.zeros(n, np.int32), np.ones(n)
    for rows, up, down, pairs in _by_saes(heldout, survivors) if heldout.text.n_tokens else ():
        support[rows], documents[rows] = count_pairs(heldout.text, up, down, pairs)
        p[rows] = approximate_p(support[rows], *shift_moments(heldout.text, up, down, pairs))
        progress(float((support > 0).mean()))
    exact = np.flatnonzero(survivors["p_is_exact"] & (support > 0))
    subset = {**_rows(survivors, exact), "heldout_support": support[exact]}
    p[exact] = _exact(heldout, subset, "heldout_support", lambda: progress(1))
    for rows, is_exact in ((np.flatnonzero((p < REPLICATION_P) & ~survivors["p_is_exact"]), False), (exact, True)):
        _take_larger_p(p, rows, heldout, survivors, lambda: progress(1), is_exact)
    replicated = (p < REPLICATION_P) & (documents >= MIN_HELDOUT_DOCUMENTS)
    return {"heldout_support": support, "heldout_p_value": p, "replicated_heldout": replicated}


def benjamini_hochberg(p_values: Array, n_tests: int) -> Array:
    """q-values when there are `n_tests` tests, of which those not given have p = 1."""
    order = np.argsort(p_values)
    scaled = p_values[order] * n_tests / np.arange(1, len(order) + 1)
    q_values = np.empty(len(order))
    q_values[order] = np.minimum(np.minimum.accumulate(scaled[::-1])[::-1], 1)
    return q_values


def _within(progress: Progress, number: int, total: int) -> Progress:
    return lambda fraction: progress(0.85 * (number + fraction) / total)


def _test_between(
    discovery: Partition, saes: tuple[int, int], options: MiningOptions, progress: Progress
) -> tuple[Table, int]:
    """The supported pairs between two SAEs, and the number of eligible ones."""
    text, (up, down) = discovery.text, discovery.view(*saes)
    up_eligible, down_eligible = (discovery.saes[n].counts >= options.s_min for n in saes)
    up_eligible &= bool(up.counts.any())  # Without links between two layers, nothing is tested.
    up_seed, down_seed = (options.seeds[n] for n in saes) if options.seeds else (up_eligible, down_eligible)
    n_eligible = int(up_eligible.sum()) * int(down_eligible.sum())
    n_eligible -= int((up_eligible & ~up_seed).sum()) * int((down_eligible & ~down_seed).sum())

    def partners_of(unit: int) -> Array:
        return np.asarray((down_eligible if up_seed[unit] else down_seed) & up_eligible[unit])

    pairs, support, documents = supported_pairs(text, up, down, options.s_min, MIN_DOCUMENTS, partners_of)
    mean, variance = shift_moments(text, up, down, pairs, progress)
    table = {
        "up_sae": np.full(len(pairs), saes[0], np.int16),
        "up": pairs.up,
        "down_sae": np.full(len(pairs), saes[1], np.int16),
        "down": pairs.down,
        "support": support,
        "documents": documents,
        "pmi": np.log(support / (up.counts[pairs.up] * down.counts[pairs.down]) * text.n_tokens),
        "null_mean": mean.astype(np.float32),
        "null_variance": variance.astype(np.float32),
        "p_value": approximate_p(support, mean, variance),
    }
    return table, n_eligible


def _joined(parts: list[Table]) -> Table:
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def _keep(table: Table, chosen: Array) -> None:
    """In place, so that only one column at a time exists twice."""
    for name in checking(table):
        table[name] = table[name][chosen]


def _rows(table: Table, chosen: Array) -> Table:
    return {name: column[chosen] for name, column in table.items()}


def pairs_by_saes(saes: Iterable[int], table: Table) -> Iterator[tuple[Array, tuple[int, int], Pairs]]:
    for up_sae, down_sae in combinations(saes, 2):
        rows = np.flatnonzero((table["up_sae"] == up_sae) & (table["down_sae"] == down_sae))
        rows = rows[np.argsort(table["up"][rows], kind="stable")]
        if len(rows):
            yield rows, (up_sae, down_sae), Pairs(table["up"][rows], table["down"][rows])


def _by_saes(
    partition: Partition, table: Table, at_keys: bool = False
) -> Iterator[tuple[Array, Firings, Firings, Pairs]]:
    for rows, saes, pairs in pairs_by_saes(partition.saes, table):
        yield rows, *partition.view(*saes, at_keys, pairs), pairs


def _take_larger_p(
    p_values: Array, chosen: Array, partition: Partition, table: Table, check_in: Callable[[], None], exact: bool
) -> None:
    """Applies the second null of mining across positions to the chosen rows."""
    ends = {name: table[name][chosen] for name in ("up_sae", "up", "down_sae", "down")}
    for rows, up, down, pairs in _by_saes(partition, ends, at_keys=True) if partition.links else ():
        text, count = partition.text, count_pairs(partition.text, up, down, pairs)[0]
        if exact:
            second = exact_p(text, up, down, pairs, count)
        else:
            second = approximate_p(count, *shift_moments(text, up, down, pairs, lambda _: check_in()))
        p_values[chosen[rows]] = np.maximum(p_values[chosen[rows]], second)
        check_in()


def _exact(partition: Partition, table: Table, count: str, check_in: Callable[[], None]) -> Array:
    p_values = np.ones(len(table["up"]))
    for rows, up, down, pairs in _by_saes(partition, table):
        for part in np.array_split(np.arange(len(rows)), 1 + len(rows) // 256):
            p_values[rows[part]] = exact_p(partition.text, up, down, pairs[part], table[count][rows[part]])
            check_in()
    return p_values


def _audit(discovery: Partition, table: Table, shuffles: int) -> Audit | None:
    n = len(table["up"])
    if not n:
        return None
    rng = np.random.default_rng(0)
    sample = _rows(table, rng.choice(n, min(n, AUDITED_PAIRS), replace=False))
    counts = np.empty((len(sample["up"]), shuffles), np.int64)
    for rows, up, down, pairs in _by_saes(discovery, sample):
        for row, u, d in zip(rows, pairs.up, pairs.down, strict=True):
            counts[row] = shifted_counts(discovery.text, up.tokens(u), down.tokens(d), shuffles, rng)
    mean, variance = sample["null_mean"], sample["null_variance"]
    varies = variance > 1e-9
    ratios = counts[varies].var(axis=1, ddof=1) / variance[varies]
    return Audit(
        pairs=len(counts),
        mean_ratio=float(np.mean(counts.mean(axis=1) / mean)),
        variance_ratio=float(ratios.mean()) if len(ratios) else None,
        false_positive_rate=float(np.mean(approximate_p(counts, mean[:, None], variance[:, None]) <= 0.05)),
    )
