"""Fitting the rate and the schedule to the batch size, the GPUs and the dataset."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from ..config import flatten
from ..errors import InputError

BATCH = "SOLVER.IMS_PER_BATCH"
LENGTH = "SOLVER.MAX_ITER"
# These count steps, so a run of another length may bring other values of them.
STEP_COUNTS = (
    LENGTH,
    "SOLVER.STEPS",
    "SOLVER.WARMUP_ITERS",
    "SOLVER.CHECKPOINT_PERIOD",
    "TEST.EVAL_PERIOD",
)
_DROPS = (2 / 3, 8 / 9)  # the paper's 60k and 80k of 90k
_DEFAULT_BATCH = 16  # detectron2's


def scaled_to_batch(
    cfg: CfgNode, layers: Sequence[Mapping[str, Any]], world_size: int
) -> dict[str, Any]:
    """Values that keep each image's share of the update, and the number of images seen.

    A value belongs to the batch size that held where it was written.

    Args:
        layers: the keys that each config file sets, base first, and last the command line's.
    """
    values = flatten(cfg)

    def layer_of(key: str) -> int:
        return max((i for i, layer in enumerate(layers) if key in layer), default=-1)

    def batch_at(index: int) -> int:
        given = [layer[BATCH] for layer in layers[: index + 1] if BATCH in layer]
        return int(given[-1]) if given else _DEFAULT_BATCH

    batch, gpus = values[BATCH], cfg.SOLVER.RECIPE_GPUS
    if world_size < gpus and layer_of(BATCH) <= layer_of("SOLVER.RECIPE_GPUS"):
        batch = max(batch // gpus, 1) * world_size
    scaled = {BATCH: batch}
    for key in ("SOLVER.BASE_LR", *STEP_COUNTS):
        factor = batch / batch_at(layer_of(key))
        if key in layers[-1] or factor == 1:
            continue
        if key == "SOLVER.BASE_LR":
            scaled[key] = values[key] * factor
        elif key == "SOLVER.STEPS":
            scaled[key] = [math.ceil(step / factor) for step in values[key]]
        else:
            scaled[key] = math.ceil(values[key] / factor)
    return scaled


def shortened(cfg: CfgNode, pinned: Collection[str]) -> dict[str, Any]:
    """Drops and a warm-up that fit into the run, where the config's reach past its end."""
    length = cfg.SOLVER.MAX_ITER
    fitted: dict[str, Any] = {}
    if any(step >= length for step in cfg.SOLVER.STEPS):
        fitted["SOLVER.STEPS"] = _drops(length)
    if length / 2 < cfg.SOLVER.WARMUP_ITERS:
        fitted["SOLVER.WARMUP_ITERS"] = length // 10
    return {key: value for key, value in fitted.items() if key not in pinned}


def for_epochs(cfg: CfgNode, epochs: float, images: int, pinned: Collection[str]) -> dict[str, Any]:
    """A whole schedule that shows each of ``images`` ``epochs`` times."""
    if LENGTH in pinned:
        raise InputError(f"--epochs and {LENGTH} both set the run's length. Give one of them.")
    epoch = images / cfg.SOLVER.IMS_PER_BATCH
    length = math.ceil(epochs * epoch)
    period = math.ceil(max(epoch, length / 5))
    schedule = {
        LENGTH: length,
        "SOLVER.STEPS": _drops(length),
        "SOLVER.WARMUP_ITERS": min(cfg.SOLVER.WARMUP_ITERS, length // 10),
        "SOLVER.CHECKPOINT_PERIOD": min(cfg.SOLVER.CHECKPOINT_PERIOD or period, period),
        "TEST.EVAL_PERIOD": period,
    }
    return {key: value for key, value in schedule.items() if key not in pinned}


def _drops(length: int) -> list[int]:
    return sorted({round(share * length) for share in _DROPS} - {0, length})
