"""Scale jitter at a fixed cost: a random zoom, then a random window of a fixed size."""

import math

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms

from ..errors import InputError

_UNIT = 32  # a model pads its input to this, so another size would be paid for and not used


def zooms(cfg: CfgNode) -> bool:
    zoom = list(cfg.INPUT.get("ZOOM", (1, 1)))
    numbers = len(zoom) == 2 and all(isinstance(factor, int | float) for factor in zoom)
    if not (numbers and 0 < zoom[0] <= zoom[1]):
        raise InputError(f"INPUT.ZOOM is {zoom}, but must be two rising factors, like [0.7, 1.4].")
    return zoom != [1, 1]


def scale_within(shape: tuple[int, ...], short: int, long: int) -> float:
    """The factor by which detectron2's two limits resize an image."""
    return min(short / min(shape), long / max(shape)) if short else 1.0


def input_side(pixels: float) -> int:
    return max(round(pixels / _UNIT), 1) * _UNIT


class RandomWindow(transforms.Augmentation):
    """``INPUT.ZOOM``, around the size that ``INPUT.MIN_SIZE_TRAIN`` gives."""

    def __init__(self, cfg: CfgNode) -> None:
        given = cfg.INPUT
        sides = np.atleast_1d(given.MIN_SIZE_TRAIN).tolist()
        by_range = given.MIN_SIZE_TRAIN_SAMPLING == "range"
        self.sides = list(range(min(sides), max(sides) + 1)) if by_range else sides
        self.long, self.zoom = given.MAX_SIZE_TRAIN, given.ZOOM

    def shrinking(self, height: int, width: int) -> transforms.Transform:
        """To the most detail that any window shows."""
        scale = scale_within((height, width), max(self.sides), self.long) * self.zoom[1]
        if scale >= 1 or 0 in self.sides:
            return transforms.NoOpTransform()
        return transforms.ResizeTransform(height, width, *_scaled((height, width), scale))

    def draw(self) -> tuple[int, float]:
        """A short side and a zoom."""
        return np.random.choice(self.sides), math.exp(np.random.uniform(*np.log(self.zoom)))

    def get_transform(self, image: np.ndarray) -> transforms.Transform:
        own = image.shape[:2]
        short, zoom = self.draw()
        scale = scale_within(own, short, self.long)
        zoomed = _scaled(own, scale * zoom)
        usual = [input_side(side * scale) for side in own]
        height, width = np.minimum(usual, zoomed)
        top, left = np.random.randint(np.subtract(zoomed, (height, width)) + 1)
        crop = Crop(int(left), int(top), int(width), int(height))
        return transforms.TransformList([transforms.ResizeTransform(*own, *zoomed), crop])


def _scaled(shape: tuple[int, ...], scale: float) -> list[int]:
    return [max(round(side * scale), 1) for side in shape]


class Crop(transforms.CropTransform):
    """The stock crop first "repairs" a polygon that crosses itself, which can drop most of it."""

    def apply_polygons(self, polygons: list[np.ndarray]) -> list[np.ndarray]:
        cut = []
        for polygon in polygons:
            points = polygon - (self.x0, self.y0)
            for axis, limit in enumerate((self.w, self.h)):
                points = _part_where(points, points[:, axis])
                points = _part_where(points, limit - points[:, axis])
            if len(points) >= 3:
                cut.append(points)
        return cut


def _part_where(points: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Sutherland and Hodgman's step: the polygon's part where the linear ``depth`` is positive."""
    inside = depth >= 0
    if inside.all():
        return points
    crosses = inside != np.roll(inside, -1)
    share = depth / np.where(crosses, depth - np.roll(depth, -1), 1)
    crossings = points + share[:, None] * (np.roll(points, -1, axis=0) - points)
    return np.stack([points, crossings], axis=1)[np.stack([inside, crosses], axis=1)]
