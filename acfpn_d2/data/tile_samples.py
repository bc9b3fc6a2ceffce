"""Training on tiles. A visit decodes a photo once and cuts many, which are shuffled in memory."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList, build_detection_train_loader, transforms
from detectron2.structures import Instances
from detectron2.utils import comm

from .loader import Loader
from .samples import Mapper, Record, training_records
from .tile_layout import Layout, lay_out
from .tiling import tile_side
from .window import Crop, RandomWindow

_PER_VISIT = 32  # tiles
_SHUFFLED_PIXELS = 50_000_000  # 150 MB: 8 visits' tiles at 448x448
_LEAST_SHUFFLED = 4 * _PER_VISIT


def samples_in_an_epoch(cfg: CfgNode) -> int:
    records = training_records(cfg)
    if side := tile_side(cfg):
        return round(sum(one.count for one in lay_out(records, side)))
    return len(records)


class _Visitor:
    """From a visit to its tiles, each as ``Mapper`` gives an image."""

    def __init__(self, cfg: CfgNode) -> None:
        self.jitter, self.side = RandomWindow(cfg), tile_side(cfg)
        self.mapper = Mapper(cfg, is_train=True)
        resizes = RandomWindow | transforms.ResizeShortestEdge
        others = [step for step in self.mapper.augmentations.augs if not isinstance(step, resizes)]
        self.mapper.augmentations = transforms.AugmentationList(others)
        self.mapper.caches = True

    def __call__(self, visit: Record) -> Record:
        rng = np.random.default_rng(np.random.randint(2**32))  # detectron2 seeds the global one
        count = int(visit["count"] + rng.random())  # a photo may be due a part of a tile
        pixels = self.mapper.read(visit)[1] if count else np.empty(0)
        tiles = [self._cut(visit["layout"], pixels, rng) for _ in range(count)]
        return {"tiles": tiles, "width": visit["width"], "height": visit["height"]}

    def _cut(self, layout: Layout, pixels: np.ndarray, rng: np.random.Generator) -> Record:
        size, zoom = self.jitter.draw()
        size = size or self.side
        tile = layout.draw(size, zoom, rng)
        resize = transforms.ResizeTransform(tile.height, tile.width, *tile.resized(size))
        cutting = transforms.TransformList([Crop(*tile[:4]), resize])
        objects = copy.deepcopy(list(layout.objects_in(tile, size)))
        record = {**layout.record, "annotations": objects}
        sample = self.mapper.augment(record, cutting, cutting.apply_image(pixels))
        return sample | {"instances": _with_cut_boxes_fitted(sample["instances"])}


def _with_cut_boxes_fitted(found: Instances) -> Instances:
    """A tile may show only an object's tip, which is narrower, or only a corner of its box."""
    if found.has("gt_masks") and len(found):
        boxes, (height, width) = found.gt_boxes.tensor, found.image_size
        at_edge = (boxes == torch.tensor([0, 0, width, height])).any(dim=1)
        if at_edge.any():
            boxes[at_edge] = found.gt_masks[at_edge].get_bounding_boxes().tensor
            return found[found.gt_boxes.nonempty(threshold=1e-3)]
    return found


class TileLoader(Loader):
    """Batches of tiles. detectron2's sampler and workers deal out the visits."""

    def __init__(self, cfg: CfgNode) -> None:
        visits = []
        for layout in lay_out(training_records(cfg), tile_side(cfg)):
            count = max(math.ceil(layout.count / _PER_VISIT), 1)
            visits += [{**layout.record, "layout": layout, "count": layout.count / count}] * count
        build = partial(
            build_detection_train_loader,
            cfg,
            dataset=DatasetFromList(visits, copy=False, serialize=False),  # they share the labels
            total_batch_size=comm.get_world_size(),
            aspect_ratio_grouping=False,
        )
        # By value: each tensor in shared memory would keep a file open while it waits.
        super().__init__(build, _Visitor(cfg), by_value=True)
        self.batch_size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        size = np.max(cfg.INPUT.MIN_SIZE_TRAIN) or tile_side(cfg)
        room = max(_SHUFFLED_PIXELS // size**2, _LEAST_SHUFFLED)
        self.shuffled = min(room, sum(visit["count"] for visit in visits)) + self.batch_size

    def __iter__(self) -> Iterator[list[Record]]:
        waiting: list[Any] = []
        for (visit,) in super().__iter__():
            waiting += visit["tiles"]
            while len(waiting) >= self.shuffled:
                yield [waiting.pop(np.random.randint(len(waiting))) for _ in range(self.batch_size)]
