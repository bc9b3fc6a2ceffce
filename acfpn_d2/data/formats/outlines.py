"""The tools' shapes as COCO's polygons and boxes. Angles are clockwise on the screen."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pycocotools.mask as mask_util

from ..masks import Mask, patch_as_rle
from ..records import Record, Unusable, numbers

Polygon = list[float]  # x, y, x, y, ...
_SAG = 0.1  # pixels between an ellipse and the polygon that stands for it


def polygon(points: Sequence[Sequence[Any]]) -> Polygon:
    flat = numbers([value for x, y in points for value in (x, y)])
    if len(flat) < 6:
        raise Unusable(f"is a polygon of {len(flat) // 2} points", "A polygon has three or more.")
    return flat


def rectangle(x1: float, y1: float, x2: float, y2: float) -> Polygon:
    """From any two opposite corners."""
    (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def ellipse(x: float, y: float, x_radius: float, y_radius: float, radians: float = 0) -> Polygon:
    # A multiple of four, so that an upright one touches its box.
    count = 4 * max(math.ceil(math.pi / 4 * math.sqrt(max(x_radius, y_radius, 0) / _SAG / 2)), 3)
    angles = [2 * math.pi * step / count for step in range(count)]
    points = [(x + x_radius * math.cos(a), y + y_radius * math.sin(a)) for a in angles]
    return turned([value for point in points for value in point], radians, x, y)


def turned(outline: Polygon, radians: float, x: float, y: float) -> Polygon:
    """About the point (x, y)."""
    if not radians:
        return outline
    cos, sin = math.cos(radians), math.sin(radians)
    spokes = [(u - x, v - y) for u, v in zip(outline[0::2], outline[1::2], strict=True)]
    return [value for u, v in spokes for value in (x + u * cos - v * sin, y + u * sin + v * cos)]


def box_around(*outlines: Polygon) -> list[float]:
    xs, ys = ([value for one in outlines for value in one[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def box_turned_in_place(x1: float, y1: float, x2: float, y2: float, degrees: float) -> list[float]:
    """The upright box around a rectangle that is turned about its centre."""
    centre = (x1 + x2) / 2, (y1 + y2) / 2
    return box_around(turned(rectangle(x1, y1, x2, y2), math.radians(degrees), *centre))


def placed_mask(patch: np.ndarray, left: int, top: int, width: Any, height: Any) -> Mask:
    """A mask of its own box, in an image of that width and height."""
    width, height = map(int, numbers([width, height]))
    inside = patch[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    return patch_as_rle(inside, (max(top, 0), max(left, 0)), (height, width))


def outlined(*polygons: Polygon) -> Record:
    """The fields of an object with these outlines."""
    return {"bbox": box_around(*polygons), "segmentation": list(polygons)}


def as_one(shapes: Sequence[Record], width: Any, height: Any) -> Record:
    """The fields of an object that was drawn in parts. Boxes count only where it has no outline."""
    parts = [part for shape in shapes for part in shape.get("segmentation", ())]
    if not parts:
        corners = [[x, y, x + w, y + h] for x, y, w, h in (shape["bbox"] for shape in shapes)]
        return {"bbox": box_around(*corners)}
    masks = [part for part in parts if isinstance(part, dict)]
    polygons = [part for part in parts if isinstance(part, list)]
    if not masks:
        return outlined(*polygons)
    size = [int(side) for side in numbers([height, width])]
    drawn = mask_util.frPyObjects(polygons, *size) if polygons else []
    return {"segmentation": masks + [{**one, "counts": one["counts"].decode()} for one in drawn]}


def refuse_shape(kind: Any) -> NoReturn:
    raise Unusable(
        f"is of the kind {kind!r}, which can't be trained on",
        "An object is a box or a shape with an area. Redraw or remove the others. Keypoints are "
        "read from COCO's and YOLO's formats.",
    )
