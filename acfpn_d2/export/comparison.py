"""An exported file against the predictor: the feature maps, then the detections."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image
from torch import Tensor

from ..data.resize import resized_within
from ..data.samples import as_tensor
from ..errors import InputError
from ..inference import Detections, Predictor
from ..inference.runtimes import RESIZED, Session, as_graph_input
from ..modeling.detectors import set_threshold

logger = logging.getLogger(__name__)

_REFUSAL = "The runtime disagrees with torch, so no file was written."
_CHECKED_SHAPES = ((0.59, 1.0), (1.0, 0.73))  # shares of the image's width and height
_QUICK_SIDE = 256  # a graph is the same at any size, so only one check has the model's own
_SHRINKING = 2.3
_PIXEL_ERROR = 2  # levels of 255: one for each axis
_LEVEL_ERROR = 1e-3  # of the level's norm
_SCORE_ERROR, _MASK_ERROR = 1e-3, 0.01
_BOX_ERROR = 1e-3  # of the image's long side
_MATCHED_SHARE = 0.9  # NMS may keep the other one of two near-tied boxes
_ENOUGH_DETECTIONS = 5


def example_inputs(predictor: Predictor, photo: Image.Image, resizes: bool) -> tuple[Tensor, ...]:
    """To trace a graph with. The threshold is low enough to leave some detections."""
    limits = _limits(predictor, quick=True)
    image = _resized(predictor, photo, limits)
    for threshold in _falling(predictor.threshold):
        if len(_run_torch(predictor, image, threshold)[0]) >= _ENOUGH_DETECTIONS:
            break
    pixels = torch.from_numpy(as_graph_input(image, is_rgb=predictor.cfg.INPUT.FORMAT == "RGB"))
    return pixels, torch.tensor(threshold), *[torch.tensor(limits)] * resizes


def compare(
    file: Path, predictor: Predictor, photo: Image.Image, maps: Sequence[str], threshold: float
) -> None:
    """Raise if the file differs from the predictor, on two crops of new shapes."""
    try:
        session = Session(file, also=maps)
        for quick, (across, down) in zip((True, False), _CHECKED_SHAPES, strict=True):
            width, height = math.ceil(across * photo.width), math.ceil(down * photo.height)
            crop, limits = photo.crop((0, 0, width, height)), _limits(predictor, quick)
            if quick:  # sharp edges that must be shrunk, which shows a lack of antialiasing
                zoom = _SHRINKING * min(limits[0] / min(crop.size), limits[1] / max(crop.size))
                sides = math.ceil(zoom * crop.width), math.ceil(zoom * crop.height)
                crop = crop.resize(sides, Image.Resampling.NEAREST)
            _compare_on(crop, limits, session, predictor, maps, threshold)
        if len(session(np.asarray(photo.resize((64, 64))), 1.0, (64, 64))["scores"]):
            raise InputError(f"{_REFUSAL} It finds objects where no score passes the threshold.")
    except (InputError, OSError):
        raise
    except Exception as error:  # the runtimes' errors share no base class
        raise InputError(f"{_REFUSAL} It fails: {error}") from error


def _compare_on(
    photo: Image.Image,
    limits: Sequence[int],
    session: Session,
    predictor: Predictor,
    maps: Sequence[str],
    highest: float,
) -> None:
    is_rgb, image = predictor.cfg.INPUT.FORMAT == "RGB", _resized(predictor, photo, limits)
    pixels = np.asarray(photo)[..., ::-1] if RESIZED in maps else as_graph_input(image, is_rgb)
    for threshold in _falling(highest):
        if len((actual := session(pixels, threshold, limits))["scores"]) >= _ENOUGH_DETECTIONS:
            break
    if RESIZED in maps:
        # The two resizes round a few pixels apart. torch gets the graph's, so that the rest of the
        # comparison can be strict.
        theirs = actual[RESIZED][0].flip(0) if is_rgb else actual[RESIZED][0]
        if image.shape != theirs.shape or (image.int() - theirs).abs().max() > _PIXEL_ERROR:
            raise InputError(f"{_REFUSAL} They resize {photo.width}x{photo.height} differently.")
        image = theirs
    expected, levels = _run_torch(predictor, image, threshold, pixels.shape[:2])
    errors = [
        (actual[name] - x).norm() / x.norm() if actual[name].shape == x.shape else torch.inf
        for name, x in levels.items()
        if name in maps
    ]
    error = torch.tensor(errors).max().item()
    matched, count = _matches(actual, expected), max(len(expected), len(actual["scores"]))
    report = (
        f"At {image.shape[2]}x{image.shape[1]}, the feature maps differ by {error:.0e} of their "
        f"norm, and {matched} of {count} detections above {threshold:g} match"
    )
    if not (error < _LEVEL_ERROR and matched >= _MATCHED_SHARE * count and count):
        raise InputError(f"{_REFUSAL} {report}.")
    logger.info(report)


def _falling(threshold: float) -> list[float]:
    return list(dict.fromkeys([threshold, threshold / 10, threshold / 1000, 0.0]))


def _limits(predictor: Predictor, quick: bool) -> list[int]:
    given = predictor.cfg.INPUT
    short = given.MIN_SIZE_TEST or _QUICK_SIDE
    return [min(short, _QUICK_SIDE) if quick else short, given.MAX_SIZE_TEST]


def _resized(predictor: Predictor, photo: Image.Image, limits: Sequence[int]) -> Tensor:
    pixels = convert_PIL_to_numpy(photo, predictor.cfg.INPUT.FORMAT)
    return as_tensor(resized_within(pixels.shape[:2], *limits).apply_image(pixels))


def _run_torch(
    predictor: Predictor, image: Tensor, threshold: float, size: Sequence[int] = ()
) -> tuple[Detections, dict[str, Tensor]]:
    model: Any = predictor.model
    levels: dict[str, Tensor] = {}
    height, width = size or image.shape[1:]
    set_threshold(model, threshold)
    with model.backbone.register_forward_hook(lambda _, __, out: levels.update(out)):
        found = predictor.detect({"image": image, "height": height, "width": width})
    set_threshold(model, predictor.threshold)
    return found, levels


def _matches(actual: dict[str, torch.Tensor], expected: Detections) -> int:
    """How many of the expected detections the graph has too, in any order."""

    def near(name: str, values: torch.Tensor, error: float) -> torch.Tensor:
        ours, theirs = (
            x.float().reshape(len(x), x.shape[1:].numel()) for x in (values, actual[name])
        )
        return torch.cdist(ours, theirs, p=torch.inf) <= error

    same = near("classes", expected.classes, 0) & near("scores", expected.scores, _SCORE_ERROR)
    same &= near("boxes", expected.boxes, _BOX_ERROR * max(expected.size))
    if expected.masks is not None:
        same &= near("masks", expected.masks, _MASK_ERROR)
    if (maps := expected.others.get("pred_keypoint_heatmaps")) is not None:
        same &= near(
            "keypoint_heatmaps",
            maps,
            _MASK_ERROR * (1 + maps.abs().sum().item() / max(maps.numel(), 1)),
        )
    return int(min(same.any(dim=0).sum(), same.any(dim=1).sum()))
