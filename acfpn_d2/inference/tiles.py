"""Detecting in an image tile by tile."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.structures import Instances
from PIL import Image
from torch import Tensor, nn

from ..data.findings import progress_bar
from ..data.samples import as_tensor
from ..data.tiling import Tile, tile_side, tiles_over
from ..limits import check_input_size
from ..modeling.detectors import head_setting, set_threshold
from .detections import Detections
from .seams import join, worth_joining

# Small tiles run together, as each alone would leave the device waiting for Python.
_BATCH_ON_CPU, _BATCH_ON_GPU = 2**19, 2**22  # pixels
_PART_SCORE, _LOWEST_SCORE = 0.4, 0.05  # a part of an object may score this share of the whole


def detect_in_tiles(model: nn.Module, cfg: CfgNode, photo: Image.Image) -> Detections:
    size, threshold = (photo.height, photo.width), head_setting(cfg, "SCORE_THRESH_TEST")
    tiles = tiles_over(*size, tile_side(cfg))
    budget = _BATCH_ON_CPU if cfg.MODEL.DEVICE == "cpu" else _BATCH_ON_GPU
    parts: list[Detections] = []
    with _keeping_parts(model, threshold), progress_bar(total=len(tiles), unit="tile") as progress:
        for batch in _batches(tiles, _size(cfg), budget):
            samples = [tile_sample(cfg, photo, tile) for tile in batch]
            with _sparing_heads(model, batch, size, threshold):
                each = Detections.found_in_each(model, samples)
            for own, tile in zip(each, batch, strict=True):
                placed = _placed(own, tile, size)
                parts.append(placed[worth_joining(placed, tile, threshold)])
            progress.update(len(batch))
    found = join(parts, tiles, size)
    return found[found.scores > threshold]


@contextmanager
def _sparing_heads(
    model: nn.Module, batch: list[Tile], size: tuple[int, int], threshold: float
) -> Iterator[None]:
    """In here, an R-CNN makes no masks or keypoints for the detections that will be dropped."""
    heads: Any = getattr(model, "roi_heads", None)
    if not (further := getattr(heads, "forward_with_given_boxes", None)):
        yield
        return

    def needed(found: Instances, tile: Tile) -> Instances:
        boxes = found.pred_boxes.clone()
        boxes.scale(tile.width / found.image_size[1], tile.height / found.image_size[0])
        own = Detections(size, boxes.tensor, found.scores, found.pred_classes)
        return found[worth_joining(_placed(own, tile, size), tile, threshold)]

    heads.forward_with_given_boxes = lambda maps, each: further(maps, [*map(needed, each, batch)])
    try:
        yield
    finally:
        del heads.forward_with_given_boxes


@contextmanager
def _keeping_parts(model: nn.Module, threshold: float) -> Iterator[None]:
    set_threshold(model, max(_PART_SCORE * threshold, min(threshold, _LOWEST_SCORE)))
    try:
        yield
    finally:
        set_threshold(model, threshold)


def _batches(tiles: list[Tile], size: int, budget: int) -> Iterator[list[Tile]]:
    for (height, width), group in groupby(tiles, lambda tile: tile.resized(size)):
        check_input_size(height, width)
        alike, count = list(group), max(budget // (height * width), 1)
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _size(cfg: CfgNode) -> int:
    return cfg.INPUT.MIN_SIZE_TEST or tile_side(cfg)


def tile_sample(cfg: CfgNode, photo: Image.Image, tile: Tile) -> dict[str, Any]:
    resized = photo.resize(tile.resized(_size(cfg))[::-1], Image.Resampling.BILINEAR, tile.corners)
    image = as_tensor(convert_PIL_to_numpy(resized, cfg.INPUT.FORMAT))
    return {"image": image, "height": tile.height, "width": tile.width}


def _placed(found: Detections, tile: Tile, size: tuple[int, int]) -> Detections:
    """In the image's pixels, and on the CPU. Heat maps would take 200 kB for each object."""
    others = {
        name: values.cpu()
        for name, values in found.others.items()
        if isinstance(values, Tensor) and name != "pred_keypoint_heatmaps"
    }
    if "pred_keypoints" in others:
        others["pred_keypoints"] = others["pred_keypoints"] + torch.tensor([tile.left, tile.top, 0])
    return replace(
        found,
        size=size,
        boxes=found.boxes.cpu() + torch.tensor([tile.left, tile.top] * 2),
        scores=found.scores.cpu(),
        classes=found.classes.cpu(),
        masks=None if found.masks is None else found.masks.cpu(),
        others=others,
    )
