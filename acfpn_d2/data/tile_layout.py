"""Which tiles training draws from a photo: most around its objects, and some without any."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.structures import BoxMode

from ..errors import InputError
from .tiling import FITTING, Tile, spans
from .window import input_side

_MOST_BACKGROUND = 0.25  # of the tiles. In a sparse set, nearly all would be
_WHOLE_SHARE = 0.7  # of the tiles around an object. The rest may cut it, as seams will
_LEAST_PIXELS, _LEAST_WHEN_COARSE = 2, 8  # of what the model is shown of an object
_LEAST_SHARE = 0.1  # of a cut object's box, or of the tile


@dataclass
class Layout:
    """A photo, divided on each level into cells of about a tile's size.

    Attributes:
        objects: the record's, without crowds. ``boxes``, ``levels`` and ``odds`` have a row each.
        levels: the finest on which an object fits into a tile.
        odds: that a tile is drawn around it.
        empty: the x, y and level of each cell's centre, where no object is of that level.
        background: how many tiles an epoch draws there.
    """

    record: dict[str, Any]
    spans: list[float]
    objects: list[dict[str, Any]]
    boxes: np.ndarray
    levels: np.ndarray
    odds: np.ndarray
    occupied: int
    empty: np.ndarray
    background: float = 0

    @classmethod
    def of(cls, record: dict[str, Any], side: int) -> "Layout":
        if not {"width", "height"} <= record.keys():
            raise InputError(
                f"The record of {record.get('file_name')} has no width and height, which "
                "INPUT.TILE needs. Add them."
            )
        size = np.array([record["width"], record["height"]])
        own = spans(record["height"], record["width"], side)
        objects = [one for one in record.get("annotations", ()) if not one.get("iscrowd")]
        corners = [BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYXY_ABS) for x in objects]
        boxes = np.array(corners, float).reshape(-1, 4)
        lengths = (boxes[:, 2:] - boxes[:, :2]).max(axis=1, initial=0)
        levels = np.searchsorted(FITTING * np.array(own[:-1]), lengths)

        odds, occupied, empty = np.zeros(len(boxes)), 0, []
        for level, span in enumerate(own):
            shape = np.ones(2) if level == len(own) - 1 else (size / span).round().clip(min=1)
            centres = (boxes[levels == level, :2] + boxes[levels == level, 2:]) / 2
            cells = tuple((centres / size * shape).clip(0, shape - 1).astype(int).T)
            counts = np.zeros(shape.astype(int))
            np.add.at(counts, cells, 1)
            odds[levels == level] = counts[cells] ** -0.5  # a crowd gets more tiles, but not all
            occupied += int(np.count_nonzero(counts))
            places = (np.argwhere(counts == 0) + 0.5) * size / shape
            empty.append(np.c_[places, np.full(len(places), level)])
        odds /= odds.sum() or 1
        return cls(record, own, objects, boxes, levels, odds, occupied, np.concatenate(empty))

    @property
    def count(self) -> float:
        """Its tiles in an epoch."""
        return self.occupied + self.background

    def draw(self, size: int, zoom: float, rng: np.random.Generator) -> Tile:
        """For a model of this input ``size``, which sees it enlarged by ``zoom``."""
        if rng.random() * self.count < self.occupied:
            index = rng.choice(len(self.odds), p=self.odds)
            low, high = self.boxes[index].reshape(2, 2)
            level, centre = self.levels[index], (low + high) / 2
            extent = (high - low) * (rng.random() < _WHOLE_SHARE)
        else:
            *place, level = rng.choice(self.empty)
            centre, extent = np.array(place), np.full(2, self.spans[int(level)] / 2)

        photo, span = (
            np.array([self.record["width"], self.record["height"]]),
            self.spans[int(level)],
        )
        usual = photo * size / span if level == len(self.spans) - 1 else (size, size)
        span /= zoom
        sides = (np.array([input_side(x) for x in usual]) * span / size).round().clip(1, photo)
        slack = (sides - extent).clip(min=0) / 2
        corner = (centre + rng.uniform(-slack, slack) - sides / 2).clip(0, photo - sides)
        left, top, width, height = map(int, (*corner, *sides))
        return Tile(left, top, width, height, span, int(level))

    def objects_in(self, tile: Tile, size: int) -> Iterator[dict[str, Any]]:
        """Without slivers, and without those that a coarse level shrinks to a speck."""
        seen = self.boxes.clip(np.tile(tile.corners[:2], 2), np.tile(tile.corners[2:], 2))
        sides, whole = (x[:, 2:] - x[:, :2] for x in (seen, self.boxes))
        pixels, is_cut = sides * size / tile.span, (seen != self.boxes).any(axis=1)
        enough = sides.prod(axis=1) > _LEAST_SHARE * whole.prod(axis=1).clip(max=tile.span**2)
        kept = ~is_cut | (enough & (pixels.min(axis=1) >= _LEAST_PIXELS))
        if tile.level:
            kept &= pixels.max(axis=1) >= _LEAST_WHEN_COARSE
        return (self.objects[index] for index in np.flatnonzero(kept))


def lay_out(records: Iterable[dict[str, Any]], side: int) -> list[Layout]:
    """With the background's share settled over all of them."""
    layouts = [Layout.of(record, side) for record in records]
    empty = sum(len(one.empty) for one in layouts)
    allowed = sum(one.occupied for one in layouts) * _MOST_BACKGROUND / (1 - _MOST_BACKGROUND)
    for one in layouts:
        one.background = len(one.empty) * min(allowed / max(empty, 1), 1)
    return layouts
