"""The map's data: all sections side by side on one sheet, and the layers that colour its spots."""

import zlib
from base64 import b64encode
from contextlib import suppress
from io import BytesIO
from math import sqrt
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image
from scipy.spatial import KDTree

from tissuevi.data import Groups, members, read_image
from tissuevi.spatial import spot_spacing

# Positions are stored in two bytes, and values in one; the last value means none.
SIDE, TOP = 65_000, 254
MAX_IMAGE_SIDE, MAX_IMAGE_PIXELS = 1800, 12_000_000
# The sheet is this much wider than high, like the window that shows it.
ASPECT = 1.7
PALETTES = {
    name: [to_hex(color) for color in colormaps[name](np.linspace(0, 1, TOP + 1))]
    for name in ("viridis", "RdBu_r", "magma_r")
}


def _packed(values: np.ndarray) -> str:
    return b64encode(zlib.compress(values.tobytes(), 1)).decode()


def _is_square_lattice(points: np.ndarray, spacing: float) -> bool:
    probes = points[:: max(len(points) // 500, 1)]
    near = KDTree(points, balanced_tree=False, compact_nodes=False).query(
        probes, [min(4, len(points))]
    )[1][:, 0]
    return bool(np.mean(np.abs(points[near] - probes).min(axis=1) < 0.05 * spacing) > 0.8)


def _histology(
    table: AnnData, spots: np.ndarray, name: str, box: np.ndarray, max_side: int
) -> str | None:
    """The part of a section's image in `box`, as a JPEG."""
    with suppress(KeyError, ValueError):
        pixels, scale = read_image(table, spots, name, None)
        pixels = pixels[..., :3] if pixels.ndim == 3 and pixels.shape[2] >= 3 else pixels.squeeze()
        if pixels.dtype != np.uint8:
            pixels = (pixels * (255 / max(pixels.max(), 1))).astype(np.uint8)
        size = np.ptp(box, axis=0) * scale
        size = (size * min(max_side / size.max(), 1)).clip(min=1).astype(int).tolist()
        extent = (scale * box).ravel().tolist()
        image = Image.fromarray(pixels).convert("RGB")
        image = image.transform(
            size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR, fillcolor="white"
        )
        image.save(buffer := BytesIO(), "JPEG", quality=80)
        return "data:image/jpeg;base64," + b64encode(buffer.getvalue()).decode()
    return None


def _shelved(sizes: np.ndarray) -> np.ndarray:
    """The top left corners of boxes that are set in rows, with room for a name above each."""
    gap = 0.035 * sqrt(sizes.prod(axis=1).sum())
    room = np.maximum(sizes, [2.5 * gap, 0]) + gap * np.array([1 / 3, 1.3])
    width = sqrt(ASPECT * room[:, 0].sum() * np.quantile(room[:, 1], 0.9))
    corners, x, y, bottom = [], 0.0, 0.0, 0.0
    for (wide, high), size in zip(room, sizes, strict=True):
        x, y = (0, bottom) if x and x + wide / 2 > width else (x, y)
        corners.append((x + (wide - size[0]) / 2, y))
        x, bottom = x + wide, max(bottom, y + high)
    return np.array(corners)


class Sheet:
    """Sections are scaled to the same spacing of their spots, which are stored in reading order."""

    def __init__(self, table: AnnData, points: np.ndarray, sections: Groups) -> None:
        parts = members(sections.codes)
        spacings = [spot_spacing(points[spots]) for spots in parts]
        boxes = [
            np.array([points[spots].min(axis=0) - 2 * step, points[spots].max(axis=0) + 2 * step])
            for spots, step in zip(parts, spacings, strict=True)
        ]
        sizes = np.ptp(boxes, axis=1) / np.array(spacings)[:, None]
        corners = _shelved(sizes)
        unit = SIDE / (corners + sizes).max()
        max_side = min(MAX_IMAGE_SIDE, int(sqrt(MAX_IMAGE_PIXELS / len(parts))))
        placed, described, start = np.empty(points.shape, "<u2"), [], 0
        for number, (name, spots, box) in enumerate(zip(sections.names, parts, boxes, strict=True)):
            corner = unit * corners[number]
            placed[spots] = np.rint(corner + (points[spots] - box[0]) * unit / spacings[number])
            described.append(
                {
                    "name": name,
                    "spots": [start, start := start + len(spots)],
                    "box": [*corner, *(corner + unit * sizes[number])],
                    "image": _histology(table, spots, name, box, max_side),
                }
            )
        self.order = np.lexsort([placed[:, 0], placed[:, 1] >> 7, sections.codes])
        self.layout = {
            "sections": described,
            "spacing": unit,
            "squares": _is_square_lattice(points[parts[0]], spacings[0]),
            "x": _packed(placed[self.order, 0]),
            "y": _packed(placed[self.order, 1]),
            "palettes": PALETTES,
        }

    def codes(self, codes: np.ndarray) -> str:
        """Each spot's category, or -1."""
        return _packed(codes[self.order].astype("<i2"))

    def layer(
        self, group: str, name: str, values: np.ndarray, unit: str, palette: str
    ) -> dict[str, Any]:
        """Whole numbers that fit into a byte stay exact; other values are rounded to one."""
        values = np.asarray(values, np.float32)
        known = np.nan_to_num(values[:: max(len(values) // 100_000, 1)])
        least, most = float(np.nanmin(values, initial=0)), float(np.nanmax(values, initial=0))
        high = float(np.quantile(np.abs(known[known != 0]), 0.99)) if known.any() else 1.0
        low, high = (-high, high) if palette == "RdBu_r" else (least, max(high, least + 1e-6))
        low, high = (0, 1) if group == "confidence" else (low, high)
        is_whole = least == 0 and high <= TOP and (known == np.rint(known)).all()
        # Beyond twice the top of the colours, a value is shown as "at least".
        first, last = (0, TOP) if is_whole else (max(least, 2 * low), min(most, 2 * high) or 1)
        stored = np.rint((values - first) * (TOP / max(last - first, 1e-9))).clip(0, TOP)
        return {
            "group": group,
            "name": name,
            "unit": unit,
            "palette": palette,
            "colors": [low, high],
            "stored": [first, last],
            "clipped": most > last,
            "values": _packed(np.nan_to_num(stored, nan=TOP + 1).astype(np.uint8)[self.order]),
        }
