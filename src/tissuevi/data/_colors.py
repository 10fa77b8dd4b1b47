"""Colours of categories, kept where scanpy keeps them."""

from collections.abc import Sequence
from itertools import cycle, islice

from tissuevi.data import keys

from ._modalities import Data


def distinct_colors(n_colors: int, taken: Sequence[str] = ()) -> list[str]:
    """Glasbey's palette, in which each colour is the farthest from those before it."""
    from colorcet import b_glasbey_category10 as palette

    # Grey stands for spots without a label.
    free = [color for color in palette if color not in taken and color[1:3] * 3 != color[1:]]
    return list(islice(cycle(free or palette), n_colors))


def category_colors(data: Data, key: str, n_colors: int) -> list[str]:
    """The colours in `uns[key + "_colors"]`, which are chosen and stored if there are too few."""
    if len(stored := data.uns.get(key + keys.COLORS_SUFFIX, ())) >= n_colors:
        return list(stored[:n_colors])
    colors = distinct_colors(n_colors)
    if not data.is_view:
        data.uns[key + keys.COLORS_SUFFIX] = colors
    return colors
