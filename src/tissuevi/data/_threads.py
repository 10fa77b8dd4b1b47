"""Run NumPy and SciPy work on the cores that torch uses."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

# Each thread holds a block of the data.
MAX_THREADS = 8


def n_threads() -> int:
    """As many as torch uses, which follows `OMP_NUM_THREADS`."""
    return min(torch.get_num_threads(), MAX_THREADS)


def in_threads[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`work` on each item, in order."""
    with ThreadPoolExecutor(n_threads()) as pool:
        return list(pool.map(work, items))
