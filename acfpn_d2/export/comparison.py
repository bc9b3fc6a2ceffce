"""onnxruntime against the predictor: the feature maps, then the detections."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import InputError
from ..inference import Detections, Predictor
from ..modeling.detectors import head_setting, set_threshold

logger = logging.getLogger(__name__)

_REFUSAL = "onnxruntime disagrees with torch, so no file was written."
_PIXEL_ERROR = 2  # levels of 255: one for each axis
_LEVEL_ERROR = 1e-3  # of the level's norm
_SCORE_ERROR, _MASK_ERROR = 1e-3, 0.01
_BOX_ERROR = 1e-3  # of the image's long side
_MATCHED_SHARE = 0.9  # NMS may keep the other one of two near-tied boxes
_ENOUGH_DETECTIONS = 5


def as_input(photo: Image.Image) -> np.ndarray:
    return np.asarray(photo)[..., ::-1].copy()


def threshold_with_detections(predictor: Predictor, photo: Image.Image) -> float:
    """The predictor's threshold, or one low enough to leave something to compare."""
    return _run_torch(predictor, predictor.prepare(photo))[0]


def _run_torch(
    predictor: Predictor, prepared: dict[str, Any]
) -> tuple[float, Detections, dict[str, Any]]:
    model: Any = predictor.model
    levels: dict[str, torch.Tensor] = {}
    own = head_setting(predictor.cfg, "SCORE_THRESH_TEST")
    with model.backbone.register_forward_hook(lambda _, __, out: levels.update(out)):
        for threshold in (own, own / 10, own / 1000, 0.0):
            set_threshold(model, threshold)
            if len(found := predictor.detect(prepared)) >= _ENOUGH_DETECTIONS:
                break
    set_threshold(model, own)
    return threshold, found, levels


def compare(model: bytes, predictor: Predictor, photos: Sequence[Image.Image]) -> None:
    """Raise if the graph, which has the threshold as an input, differs from the predictor."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(photo: Image.Image, threshold: float) -> dict[str, torch.Tensor]:
        inputs = {"image": as_input(photo), "threshold": np.array(threshold, np.float32)}
        try:
            outputs = session.run(None, inputs)
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(f"{_REFUSAL} It fails: {error}") from None
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    for photo in photos:
        # The two resizes round a few pixels apart. torch gets the graph's, so that the rest of the
        # comparison can be strict.
        prepared, resized = predictor.prepare(photo), run(photo, 1.0)["resized"][0]
        resized = resized.flip(0) if predictor.cfg.INPUT.FORMAT == "RGB" else resized
        own = prepared["image"]
        if own.shape != resized.shape or (own.int() - resized).abs().max() > _PIXEL_ERROR:
            raise InputError(f"{_REFUSAL} They resize {photo.width}x{photo.height} differently.")
        threshold, expected, levels = _run_torch(predictor, {**prepared, "image": resized})
        actual = run(photo, threshold)
        errors = [
            (actual[name] - x).norm() / x.norm() if actual[name].shape == x.shape else torch.inf
            for name, x in levels.items()
        ]
        error = torch.tensor(errors).max().item()
        matched, count = _matches(actual, expected), max(len(expected), len(actual["scores"]))
        report = (
            f"At {photo.width}x{photo.height}, the feature maps differ by {error:.0e} of their "
            f"norm, and {matched} of {count} detections above {threshold:g} match"
        )
        if not (error < _LEVEL_ERROR and matched >= _MATCHED_SHARE * count and count):
            raise InputError(f"{_REFUSAL} {report}.")
        logger.info(report)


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
    return int(min(same.any(dim=0).sum(), same.any(dim=1).sum()))
