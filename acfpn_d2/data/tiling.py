"""``INPUT.TILE``: where the tiles of an image lie.

Above the tiles stand coarser levels, up to the whole image, for the objects that no tile holds. A
level's *span* is the length, in the image's pixels, that is resized to the model's input size.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

OVERLAP = 0.2  # of a tile's side, at least. An object that is no longer is whole in some tile
FITTING = 0.5  # of a level's span. A longer object is the next level's
_STEP = 3  # from one level's span to the next one's
_SHORT_OVER_LONG = 0.6  # as detectron2's two limits on an image's size


class Tile(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    span: float
    level: int
    finer: float = 0  # the span of the level below

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.width, self.top + self.height

    def resized(self, size: float) -> tuple[int, int]:
        """Its height and width for a model of this input size."""
        height, width = (max(round(x * size / self.span), 1) for x in (self.height, self.width))
        return height, width


def tile_side(cfg: CfgNode) -> int:
    return cfg.INPUT.get("TILE", 0)


def spans(height: int, width: int, side: int) -> list[float]:
    """Finest first. The last level has the whole image in one piece."""
    if max(height, width) <= side:
        return [side]
    whole = max(min(height, width), _SHORT_OVER_LONG * max(height, width), side)
    levels: list[float] = [side]
    while 1.5 * _STEP * levels[-1] < whole:
        levels.append(_STEP * levels[-1])
    return [*levels, whole]


def tiles_over(height: int, width: int, side: int) -> list[Tile]:
    """Of every level, finest first. Those of one level have one size."""
    *levels, whole = spans(height, width, side)
    tiles, finer = [], 0
    for level, span in enumerate(map(int, levels)):
        size = min(span, width), min(span, height)
        for top, left in product(_starts(height, span), _starts(width, span)):
            tiles.append(Tile(left, top, *size, span, level, finer))
        finer = span
    return [*tiles, Tile(0, 0, width, height, whole, len(levels), finer)]


def _starts(length: int, side: int) -> list[int]:
    room = max(length - side, 0)
    count = math.ceil(room / (side * (1 - OVERLAP))) + 1
    return np.linspace(0, room, count).round().astype(int).tolist()


def most_in_a_tile(boxes: list[tuple[float, float, float, float]], side: int) -> int:
    """About the most of an image's boxes (x, y, width, height) that a model is shown at once."""
    if not (side and boxes):
        return len(boxes)
    table = np.array(boxes)
    cells = (table[:, :2] + table[:, 2:] / 2) // side
    return int(np.unique(cells, axis=0, return_counts=True)[1].max())
