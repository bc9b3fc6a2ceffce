"""Detecting in an image tile by tile."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image
from torch import Tensor, nn

from ..data.findings import progress_bar
from ..data.samples import as_tensor
from ..data.tiling import Tile, tile_side, tiles_over
from ..limits import check_input_size
from ..modeling.detectors import head_setting, set_threshold
from .detections import Detections
from .seams import join

# Small tiles run together, as each alone would leave the device waiting for Python.
_BATCH_ON_CPU, _BATCH_ON_GPU = 2**19, 2**22  # pixels
_PART_SCORE, _LOWEST_SCORE = 0.4, 0.05  # a part of an object may score this share of the whole


def detect_in_tiles(model: nn.Module, cfg: CfgNode, photo: Image.Image) -> Detections:
    size = cfg.INPUT.MIN_SIZE_TEST or tile_side(cfg)
    tiles = tiles_over(photo.height, photo.width, tile_side(cfg))
    threshold = head_setting(cfg, "SCORE_THRESH_TEST")
    budget = _BATCH_ON_CPU if cfg.MODEL.DEVICE == "cpu" else _BATCH_ON_GPU
    parts: list[Detections] = []
    with _keeping_parts(model, threshold), progress_bar(total=len(tiles), unit="tile") as progress:
        for batch in _batches(tiles, size, budget):
            samples = [_sample(photo, tile, size, cfg.INPUT.FORMAT) for tile in batch]
            parts += map(_placed, Detections.found_in_each(model, samples), batch)
            progress.update(len(batch))
    found = join(parts, tiles, (photo.height, photo.width))
    return found[found.scores > threshold]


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


def _sample(photo: Image.Image, tile: Tile, size: int, image_format: str) -> dict[str, Any]:
    resized = photo.resize(tile.resized(size)[::-1], Image.Resampling.BILINEAR, tile.corners)
    image = as_tensor(convert_PIL_to_numpy(resized, image_format))
    return {"image": image, "height": tile.height, "width": tile.width}


def _placed(found: Detections, tile: Tile) -> Detections:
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
        boxes=found.boxes.cpu() + torch.tensor([tile.left, tile.top] * 2),
        scores=found.scores.cpu(),
        classes=found.classes.cpu(),
        masks=None if found.masks is None else found.masks.cpu(),
        others=others,
    )
