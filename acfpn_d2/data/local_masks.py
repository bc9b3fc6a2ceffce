"""Training masks that take only the pixels around each object.

detectron2 decodes each RLE mask at the photo's size, and keeps each at the whole input's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.structures import BitMasks, Boxes, polygons_to_bitmask
from PIL import Image
from pycocotools.mask import toBbox
from torch import Tensor
from torchvision.ops import roi_align

from .masks import rle_at

_MARGIN = 2  # empty pixels around a patch, so that its edge is sampled as in the whole mask

Grid = tuple[np.ndarray, np.ndarray]  # for each row and each column of the input, the photo's


class _Patch(NamedTuple):
    left: int
    top: int
    pixels: np.ndarray


def source_grid(applied: Sequence[Any], height: int, width: int) -> Grid | None:
    """None, if a transform does more than crop, resize and flip."""
    rows, columns = np.arange(height), np.arange(width)
    for step in applied:
        if isinstance(step, transforms.ResizeTransform):
            rows, columns = _nearest(rows, step.new_h), _nearest(columns, step.new_w)
        elif isinstance(step, transforms.CropTransform):
            rows, columns = rows[step.y0 :][: step.h], columns[step.x0 :][: step.w]
        elif isinstance(step, transforms.HFlipTransform):
            columns = columns[::-1]
        elif isinstance(step, transforms.VFlipTransform):
            rows = rows[::-1]
        elif not isinstance(step, transforms.NoOpTransform):
            return None
    return rows, columns


def _nearest(places: np.ndarray, count: int) -> np.ndarray:
    line = Image.fromarray(places[None].astype(np.int32))
    return np.asarray(line.resize((count, 1), Image.Resampling.NEAREST))[0].astype(np.int64)


class LocalMasks:
    """What a mask head asks of ``BitMasks``, with the same answers."""

    def __init__(self, patches: list[_Patch], size: tuple[int, int]) -> None:
        self.patches, self.image_size = patches, size

    @classmethod
    def of(cls, masks: Sequence[Any], applied: Any, grid: Grid) -> "LocalMasks":
        """From COCO's polygons and compressed RLE, in the photo's pixels."""
        size = len(grid[0]), len(grid[1])
        patches = [
            _from_rle(mask, grid) if isinstance(mask, dict) else _from_polygons(mask, applied, size)
            for mask in masks
        ]
        return cls(patches, size)

    def __len__(self) -> int:
        return len(self.patches)

    def __getitem__(self, which: Any) -> "LocalMasks":
        which = which.cpu() if isinstance(which, Tensor) else which
        indices = torch.arange(len(self))[which].view(-1).tolist()
        return LocalMasks([self.patches[index] for index in indices], self.image_size)

    def nonempty(self) -> Tensor:
        return torch.tensor([bool(patch.pixels.any()) for patch in self.patches], dtype=torch.bool)

    def get_bounding_boxes(self) -> Boxes:
        boxes = torch.zeros(len(self), 4)
        for box, (left, top, pixels) in zip(boxes, self.patches, strict=True):
            if pixels.any():
                own = BitMasks(pixels[None]).get_bounding_boxes().tensor[0]
                box[:] = own + torch.tensor([left, top, left, top])
        return Boxes(boxes)

    def crop_and_resize(self, boxes: Tensor, size: int) -> Tensor:
        crops = torch.zeros(len(self), size, size, dtype=torch.bool)
        for crop, box, (left, top, pixels) in zip(crops, boxes.cpu(), self.patches, strict=True):
            region = box[None] - torch.tensor([left, top, left, top])
            patch = torch.from_numpy(pixels)[None, None].float()
            crop[:] = roi_align(patch, [region], size, aligned=True)[0, 0] >= 0.5
        return crops.to(boxes.device)

    def whole(self) -> BitMasks:
        masks = np.zeros((len(self), *self.image_size), bool)
        for mask, (left, top, pixels) in zip(masks, self.patches, strict=True):
            mask[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
        return BitMasks(masks)


def _span(low: float, high: float, length: int) -> slice:
    start = min(max(int(low) - _MARGIN, 0), length - 1)
    return slice(start, min(max(int(high) + 1 + _MARGIN, start + 1), length))


def _from_rle(rle: dict[str, Any], grid: Grid) -> _Patch:
    x, y, width, height = toBbox(rle)
    spans = []
    for places, start, extent in ((grid[0], y, height), (grid[1], x, width)):
        inside = np.flatnonzero((places >= start) & (places < start + extent))
        spans.append(_span(inside[0], inside[-1], len(places)) if len(inside) else slice(0, 1))
    pixels = rle_at(rle, grid[0][spans[0]], grid[1][spans[1]])
    return _Patch(spans[1].start, spans[0].start, pixels)


def _from_polygons(polygons: list[Any], applied: Any, size: tuple[int, int]) -> _Patch:
    moved = applied.apply_polygons([np.reshape(polygon, (-1, 2)) for polygon in polygons])
    points = np.concatenate([*moved, np.zeros((0 if moved else 1, 2))])
    across, down = map(_span, points.min(axis=0), points.max(axis=0), size[::-1])
    local = [(polygon - (across.start, down.start)).ravel() for polygon in moved]
    pixels = polygons_to_bitmask(local, down.stop - down.start, across.stop - across.start)
    return _Patch(across.start, down.start, np.ascontiguousarray(pixels))
