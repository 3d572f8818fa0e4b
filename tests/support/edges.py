"""Edges of the planted model, as candidate keys."""

from tests.support import planted

WIRED = [
    *((0, s, 1, t) for s, t in zip(planted.SOURCES, planted.TARGETS, strict=True)),
    *((1, t, 2, s) for t, s in zip(planted.TARGETS, planted.SINKS, strict=True)),
    *((0, s, 2, k) for s, k in zip(planted.SOURCES, planted.SINKS, strict=True)),
]
DECOYS = [(0, d, 1, t) for d, t in zip(planted.DECOYS, planted.DECOY_TARGETS, strict=True)]
CARRIED = (0, planted.BACKGROUND[5], 1, planted.BACKGROUND[5])
INHIBITION = (0, planted.INHIBITOR, 1, planted.INHIBITED)
