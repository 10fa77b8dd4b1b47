"""Labels as named outlines, as QuPath reads and writes them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from matplotlib.colors import to_rgb

from tissuevi.data import Groups, keys, members
from tissuevi.spatial import outlines, spot_spacing


def _name(properties: dict) -> str | None:
    """An outline's class, or else its own name."""
    kind = properties.get("classification")
    if isinstance(kind, dict):
        kind = kind.get("name") or ": ".join(kind.get("names", []))
    return kind or properties.get("name")


def _extent(corners: np.ndarray) -> str:
    return "x {:.0f} to {:.0f}, y {:.0f} to {:.0f}".format(*corners.T.ravel())


def read_outlines(path: Path, points: np.ndarray, sections: Groups) -> np.ndarray:
    """The name of the smallest outline that holds each of the `points`, or `None`."""
    try:
        content = json.loads(path.read_bytes())
        features = content if isinstance(content, list) else content.get("features", [content])
        named = [each for each in features if _name(each.get("properties") or {})]
        shapes = [shapely.make_valid(shapely.geometry.shape(each["geometry"])) for each in named]
    except (ValueError, AttributeError, KeyError, shapely.errors.ShapelyError) as error:
        raise ValueError(f"{path} is not a readable GeoJSON file: {error}") from error
    if not named:
        raise ValueError(f"{path} labels none of the spots: its outlines need a class or a name.")
    labels, by_section = np.full(len(points), None), members(sections.codes)
    for shape, feature in sorted(zip(shapes, named, strict=True), key=lambda pair: -pair[0].area):
        section = str(feature["properties"].get(keys.SECTION))
        if len(by_section) > 1 and section not in sections.names:
            raise ValueError(
                f"The outlines in {path} do not say which section they are drawn on. Name it with "
                "section=."
            )
        spots = by_section[sections.names.index(section) if len(by_section) > 1 else 0]
        # A line or a point marks the spots that it touches.
        shape = shape if shape.area else shape.buffer(0.6 * spot_spacing(points[spots]))
        shapely.prepare(shape)
        labels[spots[shapely.intersects_xy(shape, points[spots])]] = str(
            _name(feature["properties"])
        )
    if pd.isna(labels).all():
        raise ValueError(
            f"{path} labels none of the spots. Its outlines span "
            f"{_extent(shapely.total_bounds(shapes).reshape(2, 2))}, and the spots "
            f"{_extent(np.quantile(points, [0, 1], axis=0))}. If their units differ, pass scale=."
        )
    return labels


def write_outlines(
    path: Path, points: np.ndarray, sections: Groups, labels: pd.Categorical, colors: list[str]
) -> None:
    """One annotation for each label in each section."""
    features = []
    for section, spots in zip(sections.names, members(sections.codes), strict=True):
        for code, shape in outlines(points[spots], labels.codes[spots]).items():
            color = [round(255 * part) for part in to_rgb(colors[code])]
            kind = {"name": str(labels.categories[code]), "color": color}
            properties = {"objectType": "annotation", "classification": kind}
            properties |= {keys.SECTION: section} if section else {}
            geometry = json.loads(shapely.to_geojson(shape))
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
