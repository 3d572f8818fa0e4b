"""How a circuit's members have fared in the full faithfulness test, subject by subject."""

from collections.abc import Sequence
from dataclasses import dataclass

from mistudio_mcp.graph.evidence import LEAST_RATIO, Rung, faithfulness_outcome
from mistudio_mcp.graph.standing import Attempt, Standing, Tally
from mistudio_mcp.graph.subjects import Subject
from mistudio_mcp.schema import Json
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import ManifestRecord

SHOWN_FAILURES = 10


@dataclass(frozen=True)
class Trial:
    subject: Subject
    tally: Tally
    manifest: ManifestRecord
    """Of the test that decides."""
    own_passes: list[str]

    @property
    def brief(self) -> Json:
        view = self.tally.view
        return {
            "subject": self.subject.name,
            "behavior_id": self.subject.behavior_id,
            "outcome": faithfulness_outcome(self.tally.holds if view.tests else None),
            "manifest_ref": self.manifest.id,
            "attempts": view.tests,
            "passes": view.passes,
        }

    @property
    def shown(self) -> Json:
        """With no full test, `passed` is null."""
        test, failed = self.manifest.summary, [attempt.source_id for attempt in self.tally.against]
        passed_when_stored = test["passed"] and self.manifest.id in failed
        reason = test["reason"] + f"; rung 3 needs both ratios to reach {LEAST_RATIO:g}" * passed_when_stored
        passed = self.tally.holds if self.tally.tests else None
        return test | self.brief | {"passed": passed, "reason": reason, "failed_manifests": failed[-SHOWN_FAILURES:]}


def trials_of(catalog: Catalog, history: Standing, own: Sequence[Attempt]) -> list[Trial]:
    """Copies of a circuit share their votes. Each is told of their failures, and of their passes once it has had a full
    test of its own since its structure last changed."""
    trials = []
    for tally in history.tallies(Rung.FAITHFUL):
        passes = [a for a in own if tally.holds and a.vote == "pass" and history.counted_for(a) in tally.passes]
        is_tested = any(a.vote and history.counted_for(a) in tally.tests for a in own)
        if (deciding := next(reversed(passes), tally.deciding)) and (is_tested or not tally.holds):
            trials.append(trial_by(catalog, deciding, tally, [attempt.source_id for attempt in passes]))
    return trials


def trial_by(catalog: Catalog, test: Attempt, tally: Tally, own_passes: list[str]) -> Trial:
    return Trial(test.subject, tally, catalog.get(ManifestRecord, test.source_id), own_passes)
