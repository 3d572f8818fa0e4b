"""A capture's events as sparse matrices."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.graph.nodes import Dictionary
from mistudio_mcp.schema import Array
from mistudio_mcp.store.events import COUNTED, Windows


def usable_tokens(capture: CaptureView) -> Array:
    """Per token, whether it enters statistics. Copies of a window would count one accident many times."""
    windows = capture.store.windows
    usable: Array = capture.store.token_status(capture.record.n_shards) == COUNTED
    usable[np.repeat(windows.duplicate, np.diff(windows.starts))] = False
    return usable


def repeated_contexts(windows: Windows, chosen: Array) -> Array:
    """Per token of the chosen windows: whether its whole context occurs again. One copy is left unmarked."""
    repeats = np.zeros(len(windows.token_ids), bool)
    for before, window in pairwise(sorted(chosen, key=lambda window: windows.tokens(window).tobytes())):
        first, second = windows.tokens(before), windows.tokens(window)
        n = min(len(first), len(second))
        repeats[windows.starts[window] :][:n] = np.logical_and.accumulate(first[:n] == second[:n])
    return repeats


def load_firings(capture: CaptureView, sae: Dictionary, keep: Array) -> sparse.csr_array:
    """Which feature fires on which of the tokens marked in `keep`: [kept tokens, features]."""
    captured = capture.captured[sae]
    per_token = np.zeros(len(keep), np.int32)
    features = np.empty(captured.events, np.int32)
    filled = 0
    for tokens, columns in capture.store.events(captured.stored_as, capture.record.n_shards, ["feature"]):
        wanted = keep[tokens]
        if kept := int(wanted.sum()):
            features[filled : filled + kept] = columns["feature"][wanted]
            counts = np.bincount(tokens - tokens[0])
            per_token[tokens[0] : tokens[0] + len(counts)] = counts
            filled += kept
    pointers = np.concatenate([[0], np.cumsum(per_token[keep])]).astype(np.int32 if filled < 2**31 else np.int64)
    shape = (len(pointers) - 1, captured.n_features)
    return sparse.csr_array((np.ones(filled, bool), features[:filled].copy(), pointers), shape=shape)
