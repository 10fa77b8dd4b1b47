"""Checks on the options and keys that users type."""

from collections.abc import Iterable
from difflib import get_close_matches
from math import inf
from numbers import Integral
from typing import cast

import numpy as np
import pandas as pd


def _alternatives(value: object, known: list[str]) -> str:
    if close := get_close_matches(str(value), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {preview(known)}." if known else "There is nothing to choose from."


def preview(names: Iterable[object], limit: int = 10) -> str:
    """The first few names, quoted, for a message."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def check_choice(argument: str, value: object, choices: Iterable[str]) -> None:
    """Refuse an option that is not among `choices`."""
    known = list(choices)
    if value not in known:
        raise ValueError(f"{argument}={value!r} is not known. {_alternatives(value, known)}")


def check_key(argument: str, key: str, keys: Iterable[str | None], where: str) -> None:
    """Refuse a key that the AnnData slot called `where` does not hold."""
    known = [name for name in keys if name is not None]
    if key not in known:
        raise KeyError(f"{argument}={key!r} is not in {where}. {_alternatives(key, known)}")


def positions_of(names: str | Iterable[str], known: pd.Index, where: str) -> np.ndarray:
    """Where each of the gene `names` stands in `known`."""
    wanted = pd.Index([names] if isinstance(names, str) else list(names))
    positions = known.get_indexer(wanted)
    if len(missing := wanted[positions < 0]):
        hint = _alternatives(missing[0], known.tolist())
        raise KeyError(f"Not among {where}: {preview(missing)}. {hint}")
    return positions


def check_count(argument: str, value: object, minimum: int = 1, maximum: float = inf) -> None:
    """Refuse anything but a whole number within the limits."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_whole and minimum <= cast(int, value) <= maximum):
        limits = f"of at least {minimum}" if maximum == inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{argument} must be a whole number {limits}, not {value!r}.")
