"""Running discovery on a capture, and writing its report."""

from itertools import combinations

import numpy as np

from mistudio_mcp.assets.saes import directions
from mistudio_mcp.capture.firings import load_firings, repeated_contexts, usable_tokens
from mistudio_mcp.capture.listing import usable_capture, why_stale
from mistudio_mcp.capture.units import CaptureView, Unit
from mistudio_mcp.discovery.counting import Array, Firings, Text, row_dot_products
from mistudio_mcp.discovery.mining import Findings, Options, Partition, Table, mine, replicate
from mistudio_mcp.discovery.pairs import FORMAT_VERSION, RunView, write_pairs
from mistudio_mcp.discovery.results import next_step
from mistudio_mcp.discovery.schemas import (
    Caps,
    DiscoveryResult,
    Fdr,
    NullSummary,
    Rate,
    Replication,
    Report,
    RunDiscovery,
    StageCounts,
    UncoveredSeed,
)
from mistudio_mcp.evidence import SAME_POSITION_DISCLOSURE
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import abridged, leading
from mistudio_mcp.store.files import require_disk_space
from mistudio_mcp.store.records import DiscoveryRecord, new_id

FIRST_CANDIDATES = 10
SHOWN_SEEDS = 40


def discover(job: Job, arguments: RunDiscovery) -> DiscoveryResult:
    capture = CaptureView(job.workspace, usable_capture(job.workspace, arguments.capture_run_id, arguments.force))
    seeds = list(dict.fromkeys(capture.resolve(ref.layer, ref.feature_idx) for ref in arguments.seed_refs or []))
    job.progress(0.02, "Reading events.")
    partition = load_partition(capture, heldout=False)
    masks = {
        layer: np.isin(np.arange(len(side.counts)), [seed.name for seed in seeds if seed.layer == layer])
        for layer, side in partition.layers.items()
    }
    options = Options(
        arguments.s_min, arguments.fdr_q, arguments.max_candidates, arguments.null_shuffles, masks if seeds else None
    )
    findings = mine(partition, options, job.phase(0.08, 0.78, "Testing pairs."))
    uncovered = _uncovered(capture, partition, findings.survivors, seeds, arguments.s_min)
    del partition
    progress = job.phase(0.78, 0.94, "Testing survivors on the held-out documents.")
    heldout = load_partition(capture, heldout=True)
    table = findings.survivors
    table |= replicate(heldout, table, progress)
    job.progress(0.95, "Writing the results.")
    table["skip_share"] = _skip_shares(capture, table)

    report = _report(capture, arguments, findings, uncovered, has_heldout=heldout.text.n_tokens > 0)
    record = DiscoveryRecord(
        id=new_id("run"),
        arguments=abridged(arguments),
        format_version=FORMAT_VERSION,
        capture_run_id=capture.record.id,
        n_candidates=report.counts_by_stage.candidates,
        report=report.model_dump(mode="json"),
    )
    require_disk_space(job.scratch, sum(column.nbytes for column in table.values()), "Raise s_min")
    write_pairs(job.staging(record.id), table)
    job.keep(record)
    run = RunView(job.workspace, record)
    return DiscoveryResult(
        run_id=record.id,
        report=report,
        candidates=leading(map(run.describe, run.first(FIRST_CANDIDATES)), 9000),
        total=record.n_candidates,
        next=next_step(record),
    )


def load_partition(capture: CaptureView, heldout: bool) -> Partition:
    windows = capture.store.windows
    keep = usable_tokens(capture) & (np.repeat(windows.heldout, np.diff(windows.starts)) == heldout)
    lengths = np.add.reduceat(keep, windows.starts[:-1], dtype=np.int64)
    starts = np.concatenate([[0], np.cumsum(lengths[lengths > 0])])
    repeats = repeated_contexts(windows, np.flatnonzero(lengths))
    text = Text(starts, windows.document[lengths > 0], windows.token_ids[keep], repeats[keep])
    return Partition(text, {layer: Firings(load_firings(capture, layer, keep)) for layer in capture.layers})


def _skip_shares(capture: CaptureView, table: Table) -> Array:
    """The share of the downstream activation that the skip connection alone would deliver."""

    def mean_activation(layer: int) -> Array:
        """In model units."""
        mean = capture.statistic(layer, "sum") / np.maximum(1, capture.statistic(layer, "events"))
        scaled: Array = mean * capture.record.at(layer).mean_scale
        return scaled

    shares = np.zeros(len(table["up"]), np.float32)
    for up_layer, down_layer in combinations(capture.layers, 2):
        decoder = directions(capture.workspace, capture.sae(up_layer), "decoder")
        encoder = directions(capture.workspace, capture.sae(down_layer), "encoder")
        rows = np.flatnonzero((table["up_layer"] == up_layer) & (table["down_layer"] == down_layer))
        up, down = table["up"][rows], table["down"][rows]
        (ups, up_rows), (downs, down_rows) = (np.unique(units, return_inverse=True) for units in (up, down))
        slopes = row_dot_products(
            decoder[ups].astype(np.float32), encoder[downs].astype(np.float32), up_rows, down_rows
        )
        shares[rows] = slopes * mean_activation(up_layer)[up] / mean_activation(down_layer)[down]
    return shares


def _uncovered(
    capture: CaptureView, partition: Partition, survivors: Table, seeds: list[Unit], s_min: int
) -> list[UncoveredSeed]:
    uncovered = []
    for seed in seeds:
        ends = ((survivors[f"{e}_layer"] == seed.layer) & (survivors[e] == seed.name) for e in ("up", "down"))
        if not any(end.any() for end in ends):
            count = partition.layers[seed.layer].counts[seed.name]
            reason = f"fires {count} times, under s_min" if count < s_min else "no partner survived"
            uncovered.append(UncoveredSeed(**capture.describe(seed).model_dump(), reason=reason))
    return uncovered


def _report(
    capture: CaptureView, arguments: RunDiscovery, findings: Findings, uncovered: list[UncoveredSeed], has_heldout: bool
) -> Report:
    table, audit = findings.survivors, findings.audit
    n_survivors = len(table["up"])
    n_candidates = min(n_survivors, arguments.max_candidates)

    def rate(n: int) -> Rate:
        tested, replicated = n if has_heldout else 0, int(table["replicated_heldout"][:n].sum())
        return Rate(tested=tested, replicated=replicated, rate=replicated / tested if tested else None)

    return Report(
        null_summary=NullSummary(
            method="within-document circular shift, with analytic moments and exact p-values for the shortlist",
            null_shuffles=arguments.null_shuffles,
            audited_pairs=audit.pairs if audit else 0,
            mean_ratio=audit.mean_ratio if audit else None,
            variance_ratio=audit.variance_ratio if audit else None,
            false_positive_rate=audit.false_positive_rate if audit else None,
        ),
        fdr=Fdr(
            method="Benjamini-Hochberg over every eligible pair",
            q=arguments.fdr_q,
            n_tests=findings.n_eligible,
            p_threshold=table["p_value"].max() if n_survivors else None,
            n_exact=int(table["p_is_exact"].sum()),
            n_dropped_by_exact_p=findings.n_dropped_by_exact_p,
        ),
        replication=Replication(**rate(n_survivors).model_dump(), shortlist=rate(n_candidates)),
        counts_by_stage=StageCounts(
            pairs_considered=findings.n_eligible,
            post_support=findings.n_supported,
            post_fdr=n_survivors,
            candidates=n_candidates,
        ),
        caps=Caps(
            max_candidates=arguments.max_candidates,
            candidates_truncated=n_survivors > n_candidates,
            beyond_shortlist=n_survivors - n_candidates,
            units=[
                {"layer": at.layer, "all": at.n_features, "eligible": findings.eligible_units[at.layer]}
                for at in capture.record.layers
            ],
            duplicate_windows_ignored=capture.record.n_duplicate_windows,
        ),
        uncovered_seeds=uncovered[:SHOWN_SEEDS],
        n_uncovered_seeds=len(uncovered),
        lag0_disclosure=SAME_POSITION_DISCLOSURE,
        stale_override=why_stale(capture.workspace, capture.record),
    )
