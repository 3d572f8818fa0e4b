"""Small tables on the device. Each copy there makes the host wait, and so does indexing with a list."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest

import torch
from torch import Tensor


def padded_table(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    """Short rows are filled with zeros."""
    return torch.tensor(list(zip_longest(*rows, fillvalue=0)), device=device).T


def padded_units(units: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each one's features, and 1 where that is no padding."""
    return padded_table(units, device), padded_table([[1] * len(features) for features in units], device)


def as_index(numbers: Sequence[int], device: torch.device) -> Tensor:
    if len(numbers) == 1:
        return torch.arange(numbers[0], numbers[0] + 1, device=device)
    return _copied(tuple(numbers), device)


@lru_cache(maxsize=256)
def _copied(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device=device)
