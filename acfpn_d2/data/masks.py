"""An annotation's ``segmentation``, in the forms that tools export."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import pycocotools.mask as mask_util

Box = tuple[float, float, float, float]  # x, y, width, height
# Polygons as arrays of doubles take a quarter of the memory of lists. A dict is compressed RLE.
Mask = list[array] | dict[str, Any]


class UnusableMask(ValueError):
    """Says what an annotation has instead of a mask."""


def read_mask(segmentation: Any, width: int, height: int) -> tuple[Mask, Box]:
    """The mask and the box around it."""
    if not segmentation or segmentation == [[]]:
        raise UnusableMask("no segmentation")
    try:
        if isinstance(segmentation, dict):
            return _read_rle([segmentation], width, height)
        if not isinstance(segmentation, list):
            raise TypeError
        if isinstance(segmentation[0], dict):
            return _read_rle(segmentation, width, height)
        return _read_polygons(segmentation, width, height)
    except UnusableMask:
        raise
    except (TypeError, ValueError, KeyError, IndexError, OverflowError):
        raise UnusableMask("a segmentation that is neither polygons nor RLE") from None


def as_coco(mask: Mask) -> Any:
    return dict(mask) if isinstance(mask, dict) else [polygon.tolist() for polygon in mask]


def mask_area(mask: Mask, width: int, height: int) -> float:
    if not isinstance(mask, dict):
        mask = mask_util.merge(mask_util.frPyObjects(as_coco(mask), height, width))
    return float(mask_util.area(mask))


def patch_as_rle(patch: np.ndarray, corner: tuple[int, int], size: tuple[int, int]) -> Mask:
    """pycocotools' encoding of a mask of ``size`` that is empty but for ``patch`` at ``corner``."""
    changes = np.diff(patch, axis=0, prepend=False, append=False)
    rows, columns = np.divmod(np.flatnonzero(changes), patch.shape[1])  # nonzero is slow in 2D
    places = (corner[1] + columns) * size[0] + corner[0] + rows
    # A run that reaches the bottom may go on at the top of the next column.
    edges, counts = np.unique(places, return_counts=True)
    area = size[0] * size[1]
    runs = np.diff(edges[(counts == 1) & (edges < area)], prepend=0, append=area)
    rle = mask_util.frPyObjects({"size": list(size), "counts": runs}, *size)
    return {"size": list(size), "counts": rle["counts"].decode()}


def rle_at(rle: dict[str, Any], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A compressed mask where these rows and columns cross. pycocotools would decode all of it."""
    # The runs go down the columns, and every second one is the object's.
    places = columns[:, None] * rle["size"][0] + rows
    runs = np.searchsorted(run_lengths(rle["counts"]).cumsum(), places, side="right")
    return np.ascontiguousarray(runs.T % 2 == 1)


def _read_polygons(polygons: list[Any], width: int, height: int) -> tuple[Mask, Box]:
    if not isinstance(polygons[0], list) or all(len(point) == 2 for point in polygons):
        polygons = [polygons]  # a single polygon, without the outer list
    kept = []
    xs: list[float] = []
    ys: list[float] = []
    for polygon in polygons:
        try:
            coordinates = array("d", polygon)
        except TypeError:  # text, or [x, y] points
            coordinates = array("d", np.array(polygon, dtype=float).ravel())
        if len(coordinates) % 2 or not math.isfinite(sum(coordinates)):
            raise UnusableMask("a segmentation with a missing or non-finite coordinate")
        if len(coordinates) >= 6:
            kept.append(coordinates)
            xs += coordinates[0::2]
            ys += coordinates[1::2]
    if not any(map(_encloses_something, kept)):
        raise UnusableMask("a segmentation without three points that enclose an area")
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    if left >= width or top >= height or right <= 0 or bottom <= 0:
        raise UnusableMask("a segmentation outside the image")
    return kept, (left, top, right - left, bottom - top)


def _encloses_something(p: Sequence[float]) -> bool:
    x, y = p[0], p[1]
    return any(
        (p[i] - x) * (p[i + 3] - y) != (p[i + 1] - y) * (p[i + 2] - x)
        for i in range(2, len(p) - 3, 2)
    )


def _read_rle(parts: list[dict[str, Any]], width: int, height: int) -> tuple[Mask, Box]:
    encoded = []
    for part in parts:
        size = [int(side) for side in part["size"]]
        if size != [height, width]:
            raise UnusableMask(f"a segmentation of size {size} on an image of {[height, width]}")
        counts = part["counts"]
        runs = run_lengths(counts) if isinstance(counts, str) else np.array(counts, dtype=np.int64)
        # pycocotools never returns from comparing a mask whose runs fall short.
        if runs.min() < 0 or runs.sum() != height * width:
            raise UnusableMask("a segmentation whose RLE counts don't add up to the image")
        encoded.append(mask_util.frPyObjects({"size": size, "counts": runs}, height, width))
    rle = mask_util.merge(encoded)
    if not mask_util.area(rle):
        raise UnusableMask("an empty segmentation")
    x, y, w, h = mask_util.toBbox(rle).tolist()
    return {"size": [height, width], "counts": rle["counts"].decode()}, (x, y, w, h)


def run_lengths(text: str | bytes) -> np.ndarray:
    """COCO's run lengths from their text form.

    A character holds five bits of a signed number, lowest first, and a bit for "more follow". From
    the fourth on, a number is the difference from the run two before.
    """
    characters = text.encode("ascii") if isinstance(text, str) else text
    codes = np.frombuffer(characters, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts)
    runs -= (codes[ends] >> 4 & 1) << 5 * lengths
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
