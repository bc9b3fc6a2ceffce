"""What every job settles before it builds a detector: the device, the sizes and the tasks."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, PanopticFPN, RetinaNet

from ..config import Draft, Origin
from ..errors import InputError
from .checks import require_registered
from .detectors import ACFPNRCNN, ACFPNRetinaNet, is_a
from .growing_limits import ROOM
from .methods import Methods
from .precision import reduced_dtype

logger = logging.getLogger(__name__)

LONG_OVER_SHORT = 1333 / 800  # detectron2's two limits
_LEAST_TILE = 32  # pixels: a cell of P5


def make_runnable(draft: Draft, stored: Mapping[str, Any], has_gpu: bool | None = None) -> None:
    """
    Args:
        stored: the settings of the run that is scored or resumed, if there is one.
        has_gpu: whether another runtime than torch, which is to run the model, can use one.
    """
    require_registered(draft.cfg)
    Methods.parse(draft.cfg.MODEL.SPEED_UPS)
    _choose_device(draft, has_gpu)
    for phase in ("TRAIN", "TEST"):
        _lift_long_side(draft, f"INPUT.MIN_SIZE_{phase}", f"INPUT.MAX_SIZE_{phase}", stored)
    _note_chosen_limits(draft, stored)
    check_tasks(draft.cfg)
    check_tiles(draft.cfg)


def _choose_device(draft: Draft, has_gpu: bool | None) -> None:
    model, gpus = draft.cfg.MODEL, torch.cuda.device_count()
    try:
        device = torch.device(model.DEVICE)
    except RuntimeError:
        raise InputError(
            f"MODEL.DEVICE is {model.DEVICE!r}, but must be like cpu or cuda:0."
        ) from None
    if has_gpu is not None:
        if device.type != "cpu" and not (has_gpu and device.type == "cuda"):
            draft.require(
                {"MODEL.DEVICE": "cpu"}, "The runtime has no GPU, so this runs on the CPU"
            )
    elif device.type == "cuda" and not torch.cuda.is_available():
        draft.require({"MODEL.DEVICE": "cpu"}, "No GPU was found, so this runs on the CPU")
    elif device.type == "cuda" and (device.index or 0) >= gpus:
        raise InputError(f"MODEL.DEVICE is {device}, but there are {gpus} GPUs.")
    if model.PRECISION == "reduced":
        dtype = reduced_dtype("reduced", model.DEVICE) or torch.float32
        logger.info(f"MODEL.PRECISION reduced is {dtype} on this device")


def _lift_long_side(draft: Draft, short: str, long: str, stored: Mapping[str, Any]) -> None:
    """A limit that was written for another short side must not undo the one that the user set."""
    origin, values = draft.origin(short), draft.values()
    if origin < Origin.FILE or origin <= draft.origin(long):
        return
    if stored.get(short) == values[short]:  # the run has settled this pair
        limit = stored[long]
    else:
        largest = max(values[short]) if isinstance(values[short], list) else values[short]
        limit = max(values[long], math.ceil(largest * LONG_OVER_SHORT))
    draft.suggest({long: limit}, f"For {short} {values[short]}", up_to=origin)
    draft.put({long: limit}, origin)


def _note_chosen_limits(draft: Draft, stored: Mapping[str, Any]) -> None:
    values = draft.values()
    fixed = {*values["TEST.FIXED_LIMITS"], *stored.get("TEST.FIXED_LIMITS", ())}
    for key in ROOM:
        # A run's own values may be fitted or shipped ones. Its list tells which are not.
        is_a_runs = stored.get(key) == values[key] or not values["DATASETS.FIT_DEFAULTS"]
        if draft.origin(key) == Origin.TYPED or (draft.is_chosen(key) and not is_a_runs):
            fixed.add(key)
    draft.put({"TEST.FIXED_LIMITS": sorted(fixed)}, Origin.RUN)


def check_tiles(cfg: CfgNode) -> None:
    if not (side := cfg.INPUT.TILE):
        return
    if side < _LEAST_TILE:
        raise InputError(f"The tile is {side} pixels, but must be {_LEAST_TILE} or more, or 0.")
    for key, on in (
        ("TEST.AUG.ENABLED", cfg.TEST.AUG.ENABLED),
        ("MODEL.LOAD_PROPOSALS", cfg.MODEL.LOAD_PROPOSALS),
    ):
        if on:
            raise InputError(f"{key} doesn't work in tiles. Set it to False, or give --tile 0.")


def check_tasks(cfg: CfgNode) -> None:
    tuned = cfg.MODEL.COMPILE or cfg.MODEL.PRECISION != "float32"
    if tuned and not is_a(cfg, ACFPNRCNN, ACFPNRetinaNet):
        raise InputError(
            "MODEL.PRECISION and MODEL.COMPILE need MODEL.META_ARCHITECTURE ACFPNRCNN or "
            "ACFPNRetinaNet, which take any backbone."
        )
    if is_a(cfg, RetinaNet) and (cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON):
        raise InputError(
            "RetinaNet predicts boxes only. Set MODEL.MASK_ON and MODEL.KEYPOINT_ON to False, or "
            "use an R-CNN."
        )
    augmentable = is_a(cfg, GeneralizedRCNN) and not is_a(cfg, PanopticFPN)
    if cfg.TEST.AUG.ENABLED and (
        not augmentable or cfg.MODEL.KEYPOINT_ON or cfg.MODEL.LOAD_PROPOSALS
    ):
        raise InputError(
            "TEST.AUG.ENABLED works only for R-CNNs without keypoints or stored proposals. "
            "Set it to False."
        )
