"""Run NumPy and SciPy work on the cores that torch uses."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Each thread holds a block of the data.
MAX_THREADS = 8


def n_threads() -> int:
    """As many as torch uses, which follows `OMP_NUM_THREADS`."""
    return min(torch.get_num_threads(), MAX_THREADS)


def in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`work` on each item, in order."""
    with ThreadPoolExecutor(n_threads()) as pool:
        return list(pool.map(work, items))
