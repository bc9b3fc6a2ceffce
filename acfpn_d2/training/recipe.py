"""``DATASETS.FIT_RECIPE``: the settings of a fine-tuning config that follow the training data.

Each is fitted only if its value is a shipped one, and the later ones follow what the user set.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import BoxMode

from ..checkpoint import Weights
from ..config import Draft, Origin
from ..data.samples import training_records
from ..data.tile_layout import lay_out
from ..data.tiling import tile_side
from ..errors import InputError
from ..modeling.growing_limits import ROOM
from ..modeling.runnable import LONG_OVER_SHORT
from ..modeling.settings import BEYOND_THE_PAPER
from ..modeling.timm_network import uses_timm
from . import schedule

_SIZES = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST")
_TILE = "INPUT.TILE"
_LONG_SIDES = ("INPUT.MAX_SIZE_TRAIN", "INPUT.MAX_SIZE_TEST")
_LEVELS = ("MODEL.FPN.IN_FEATURES", "MODEL.RPN.IN_FEATURES", "MODEL.ROI_HEADS.IN_FEATURES")
_ANCHORS, _SHAPES = "MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"
_SAMPLES = ("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE")
_TRAINING_PROPOSALS = ("MODEL.RPN.PRE_NMS_TOPK_TRAIN", "MODEL.RPN.POST_NMS_TOPK_TRAIN")
_BEFORE_NMS, _AFTER_NMS = "MODEL.RPN.PRE_NMS_TOPK_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"
_KEYPOINT_HEAD = "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS"
_CONTEXT = ["MODEL.ACFPN.CEM.DILATIONS", *BEYOND_THE_PAPER]
_FROM_SCRATCH = {"MODEL.BACKBONE.FREEZE_AT": 0, "SOLVER.BACKBONE_MULTIPLIER": 1.0}
_NORM, _WORKERS = "MODEL.RESNETS.NORM", "DATALOADER.NUM_WORKERS"
_FITTED = [*_SIZES, *_LONG_SIDES, *_LEVELS, _ANCHORS, _SHAPES, *_SAMPLES, *_TRAINING_PROPOSALS]
_FITTED += [_TILE, _BEFORE_NMS, _AFTER_NMS, *_FROM_SCRATCH, _NORM, _KEYPOINT_HEAD, *_CONTEXT]

# The pixels that a small object should span, and the least and the greatest short side.
_ON_CPU, _ON_GPU = (14, 256, 768), (32, 640, 1024)
_TILED_ON_CPU, _TILED_ON_GPU = 384, 768  # the size of a tile that the recipe chooses
_TOO_SMALL_FOR_P3 = 10  # pixels
_TILES_COUNTED = 4  # of each photo
_ENOUGH_FOR_A_MEDIAN = 10  # objects of a class


@dataclass(frozen=True)
class _Objects:
    """The training set's. The first three have a row for each object."""

    sides: np.ndarray  # width and height
    images: np.ndarray  # its image's short and long side, or its tile's
    classes: np.ndarray
    counts: np.ndarray  # for each image, or for some tiles
    samples: int  # in an epoch

    @classmethod
    def of(cls, cfg: CfgNode) -> "_Objects":
        rows, counts, records = [], [], training_records(cfg)
        for record in records:
            if not {"width", "height"} <= record.keys():
                raise InputError(
                    f"The record of {record.get('file_name')} has no width and height. Add them, "
                    "or set DATASETS.FIT_RECIPE False."
                )
            image = sorted((record["width"], record["height"]))
            objects = [one for one in record.get("annotations", ()) if not one.get("iscrowd")]
            counts.append(len(objects))
            for one in objects:
                box = BoxMode.convert(one["bbox"], one["bbox_mode"], BoxMode.XYWH_ABS)
                rows.append([*box[2:], *image, one["category_id"]])
        table, samples = np.array(rows, float).reshape(-1, 5), len(counts)
        if tile := tile_side(cfg):
            layouts, rng = lay_out(records, tile), np.random.default_rng(0)
            spans = [np.array(one.spans)[one.levels] for one in layouts]
            table[:, 2:4] = np.concatenate([[], *spans])[:, None]
            samples = round(sum(one.count for one in layouts))
            counts = [
                len(list(one.objects_in(one.draw(tile, 1, rng), tile)))
                for one in layouts
                for _ in range(max(_TILES_COUNTED, one.occupied // 4) if one.occupied else 0)
            ]
        if not len(table := table[(table[:, :2] > 0).all(axis=1)]):
            raise InputError(f"There is no object to train on in {', '.join(cfg.DATASETS.TRAIN)}.")
        return cls(table[:, :2], table[:, 2:4], table[:, 4], np.array(counts), samples)

    def sizes(self, short: float, long: float = math.inf) -> np.ndarray:
        """The root of each box's area, in an image that is resized to these limits."""
        scales = ((short, long) / self.images).min(axis=1) if short else 1
        return np.sqrt(self.sides.prod(axis=1)) * scales

    def small(self, sizes: np.ndarray) -> float:
        """The lower quartile, or a class's median if that is less: AP weighs all classes alike."""
        names, counts = np.unique(self.classes, return_counts=True)
        common = names[counts >= _ENOUGH_FOR_A_MEDIAN]
        medians = [np.median(sizes[self.classes == name]) for name in common]
        return float(min([np.quantile(sizes, 0.25), *medians]))


def note_unchanged(draft: Draft) -> None:
    """A program's config sets every key. Those that it left as they were shipped are fitted too."""
    if draft.cfg.DATASETS.FIT_RECIPE:
        family = "small" if draft.cfg.MODEL.ROI_HEADS.NAME == "LeanCascadeROIHeads" else "coco"
        keys = [*_FITTED, *schedule.STEP_COUNTS, _WORKERS]
        draft.count_as_shipped(f"finetune/mask_rcnn_{family}", keys)


def fit_recipe(draft: Draft, weights: Weights | None, resumed: bool, has_length: bool) -> None:
    """
    Args:
        weights: those that the run starts from or, if ``resumed``, goes on from.
        has_length: ``--minutes`` or ``--epochs`` sets it.
    """
    cfg, stored = draft.cfg, weights.settings if weights else {}
    if not cfg.DATASETS.FIT_RECIPE:
        return
    if cfg.MODEL.DEVICE == "cpu":  # a worker would take a core from the model, and has no cache
        _fit(draft, {_WORKERS: 0})
    if resumed:
        _keep(draft, stored, _FITTED if has_length else [*_FITTED, *schedule.STEP_COUNTS])
    else:
        objects = _Objects.of(cfg)
        if _fit_tile(draft, objects):
            objects = _Objects.of(cfg)
        else:
            _fit_size(draft, objects)
        if weights and weights.class_count is not None:  # trained heads know their own anchors
            _keep(draft, stored, [*_LEVELS, _ANCHORS, _SHAPES])
        else:
            _fit_anchors(draft, objects)
        if weights and "backbone.cem.fuse.weight" in weights.state:  # a trained context, too
            _keep(draft, stored, _CONTEXT)
        _fit_samples(draft, objects.counts)
        if stored.get("MODEL.KEYPOINT_ON"):
            _keep(draft, stored, [_KEYPOINT_HEAD])
        elif cfg.MODEL.KEYPOINT_ON and cfg.MODEL.ROI_HEADS.NAME == "LeanCascadeROIHeads":
            _fit(draft, {_KEYPOINT_HEAD: [cfg.MODEL.FPN.OUT_CHANNELS] * 4})
        if weights is None:
            norm = {} if uses_timm(cfg) else {_NORM: "BN"}
            _fit(draft, {**_FROM_SCRATCH, **norm}, "With no pretrained weights")
        if not has_length and not _is_set(draft, schedule.LENGTH):
            images = objects.samples
            epochs = max(round(300 / math.sqrt(images)), 6)
            schedule.fit_to_epochs(draft, epochs, images, up_to=Origin.SHIPPED)
    draft.put({"DATASETS.FIT_RECIPE": False}, Origin.RUN)  # a stored config is final


def _is_set(draft: Draft, key: str) -> bool:
    return draft.origin(key) > Origin.SHIPPED


def _fit(draft: Draft, values: Mapping[str, Any], why: str = "") -> None:
    draft.suggest(values, why, up_to=Origin.SHIPPED)


def _keep(draft: Draft, stored: Mapping[str, Any], keys: list[str]) -> None:
    _fit(draft, {key: stored[key] for key in keys if key in stored})


def _fit_tile(draft: Draft, objects: _Objects) -> bool:
    """If even the greatest size would shrink the small objects too far. Says whether it did."""
    on_cpu = draft.cfg.MODEL.DEVICE == "cpu"
    span, _, most = _ON_CPU if on_cpu else _ON_GPU
    own, shrunk = objects.small(objects.sizes(0)), objects.small(objects.sizes(most))
    if draft.cfg.INPUT.TILE or any(_is_set(draft, key) for key in (_TILE, *_SIZES)):
        return False
    if shrunk >= min(_TOO_SMALL_FOR_P3, own / 1.5) or draft.cfg.TEST.AUG.ENABLED:
        return False
    size = _TILED_ON_CPU if on_cpu else _TILED_ON_GPU
    scale = min(np.clip(1, span / own, 1.5 * span / own), 2)  # the photo's own, if that will do
    values = {_TILE: round(size / scale), _SIZES[0]: [size], _SIZES[1]: size}
    longs = {key: math.ceil(size * LONG_OVER_SHORT) for key in _LONG_SIDES}
    _fit(draft, {k: max(v, draft.values()[k]) for k, v in longs.items()})
    _fit(draft, values, f"In a whole image, small objects would shrink to {shrunk:.1f} pixels")
    return True


def _fit_size(draft: Draft, objects: _Objects) -> None:
    values = draft.values()
    if chosen := [key for key in _SIZES if _is_set(draft, key)]:  # one of the two sets both
        short, why = int(np.max(values[chosen[0]])), f"For {chosen[0]} {values[chosen[0]]}"
    else:
        span, least, most = _ON_CPU if draft.cfg.MODEL.DEVICE == "cpu" else _ON_GPU
        share = objects.small(objects.sizes(1))
        # Enlarging an image further would cost time and show nothing new.
        wanted = min(np.clip(span / share, least, most), 2 * np.median(objects.images[:, 0]))
        short = max(round(max(wanted, draft.cfg.INPUT.TILE) / 32), 2) * 32  # a tile isn't shrunk
        whole = "a tile's" if draft.cfg.INPUT.TILE else "an image's short"
        why = f"Small objects span {share:.1%} of {whole} side"
    longs = {key: max(values[key], math.ceil(short * LONG_OVER_SHORT)) for key in _LONG_SIDES}
    _fit(draft, {_SIZES[0]: [short], _SIZES[1]: short, **longs}, why)


def _fit_anchors(draft: Draft, objects: _Objects) -> None:
    given = draft.cfg.INPUT
    sizes = objects.sizes(np.max(given.MIN_SIZE_TRAIN), given.MAX_SIZE_TRAIN)
    small = objects.small(sizes)
    finest = _chosen_level(draft) or (2 if small < _TOO_SMALL_FOR_P3 else 3)
    stages, levels = ([f"{name}{level}" for level in range(finest, 6)] for name in ("res", "p"))
    _fit(draft, dict(zip(_LEVELS, (stages, [*levels, "p6"], levels), strict=True)), "The levels")

    if given.TILE:  # the smallest objects are what tiles are for
        small = min(small, float(np.quantile(sizes, 0.05)))
    count, stride = len(draft.cfg.MODEL.RPN.IN_FEATURES), 2**finest
    first = np.clip(1.5 * small, 2.5 * stride, 6 * stride)
    growth = np.clip((np.quantile(sizes, 0.98) / first) ** (1 / max(count - 1, 1)), 2, 2.5)
    flat, tall = np.quantile(objects.sides[:, 1] / objects.sides[:, 0], [0.1, 0.9])
    flat, tall = np.clip(flat, 1 / 8, 1 / 2), np.clip(tall, 2, 8)
    anchors = {
        _ANCHORS: [[round(first * growth**level)] for level in range(count)],
        _SHAPES: [[round(float(ratio), 2) for ratio in (flat, math.sqrt(flat * tall), tall)]],
    }
    _fit(draft, anchors, f"For objects of {small:.0f} to {np.quantile(sizes, 0.98):.0f} pixels")


def _chosen_level(draft: Draft) -> int | None:
    """The finest level, if one of the user's settings implies it."""
    values = draft.values()
    named = [name[-1] for key in _LEVELS if _is_set(draft, key) for name in values[key]]
    if named:
        return int(min(named)) if min(named) in "2345" else None
    count = len(values[_ANCHORS])
    return 7 - count if _is_set(draft, _ANCHORS) and 2 <= count <= 5 else None


def _fit_samples(draft: Draft, counts: np.ndarray) -> None:
    """Enough for a crowded image, and never fewer than the config has."""
    values, usual = draft.values(), float(counts[counts > 0].mean())
    regions = min(2 ** math.ceil(math.log2(4 * usual)), 512)
    # Every tile would pay for the fullest one, whose limits grow by themselves.
    most = int(np.quantile(counts, 0.9) if draft.cfg.INPUT.TILE else counts.max())
    after_nms = ROOM[_AFTER_NMS] * most
    wanted = {
        _SAMPLES[0]: regions,
        _SAMPLES[1]: regions // 8 if values[_SAMPLES[1]] else 0,
        **dict.fromkeys(_TRAINING_PROPOSALS, 4 * regions),
        _BEFORE_NMS: 2 * after_nms,
        _AFTER_NMS: after_nms,
    }
    raised = {key: max(value, values[key]) for key, value in wanted.items()}
    sample = "a tile" if draft.cfg.INPUT.TILE else "an image"
    _fit(draft, raised, f"For {usual:.0f} objects in {sample}, and up to {counts.max():,}")
