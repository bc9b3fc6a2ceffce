"""Fitting the rate and the schedule to the batch size, the GPUs and the dataset.

Only our own recipes are scaled. What users wrote, and what a run stored, stays as it is.
"""

import math
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.solver import build_lr_scheduler

from ..config import Draft, Origin, flatten
from ..errors import InputError

BATCH, RATE = "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR"
LENGTH, DROPS, WARM_UP = "SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS"
# These count steps, so a run of another length may bring other values of them.
STEP_COUNTS = (LENGTH, DROPS, WARM_UP, "SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD")
_DROP_SHARES = (2 / 3, 8 / 9)  # the paper's 60k and 80k of 90k


def fit_to_batch(draft: Draft, world_size: int, epochs: float | None) -> None:
    """Keep each image's share of the update, and the number of images seen."""
    solver = draft.cfg.SOLVER
    if solver.IMS_PER_BATCH < 1:
        raise InputError(f"{BATCH} is {solver.IMS_PER_BATCH}, but must be at least 1.")
    if epochs is not None and draft.origin(LENGTH) == Origin.TYPED:
        raise InputError(f"--epochs and {LENGTH} both set the run's length. Give one of them.")
    if solver.REFERENCE_WORLD_SIZE:
        _scale_as_detectron2_does(draft, world_size)
    elif BATCH in draft.shipped:
        batch = solver.IMS_PER_BATCH
        if draft.origin(BATCH) == Origin.SHIPPED and world_size < solver.RECIPE_GPUS:
            batch = max(batch // solver.RECIPE_GPUS, 1) * world_size
        scaled = _scaled(draft, batch / draft.shipped[BATCH])
        if epochs is not None:  # they are set anew, and told then
            counts = {key: scaled.pop(key) for key in STEP_COUNTS if key in scaled}
            draft.put(counts, Origin.SHIPPED)
        draft.suggest({BATCH: batch, **scaled}, f"Scaled to {batch} images a step", Origin.SHIPPED)
    if solver.IMS_PER_BATCH % world_size:
        raise InputError(
            f"{BATCH} is {solver.IMS_PER_BATCH}, but must be a multiple of the number of "
            f"processes, {world_size}."
        )


def _scaled(draft: Draft, factor: float) -> dict[str, Any]:
    shipped, scaled = draft.shipped, {}
    for key in (RATE, *STEP_COUNTS):
        if draft.origin(key) != Origin.SHIPPED:
            continue
        if key == RATE:
            scaled[key] = shipped[key] * factor
        elif key == DROPS:
            scaled[key] = [math.ceil(step / factor) for step in shipped[key]]
        else:
            scaled[key] = math.ceil(shipped[key] / factor)
    return scaled


def _scale_as_detectron2_does(draft: Draft, world_size: int) -> None:
    solver = draft.cfg.SOLVER
    reference = solver.REFERENCE_WORLD_SIZE
    if solver.IMS_PER_BATCH % reference:
        raise InputError(f"{BATCH} must be a multiple of SOLVER.REFERENCE_WORLD_SIZE, {reference}.")
    scaled = flatten(DefaultTrainer.auto_scale_workers(draft.cfg, world_size))
    draft.suggest(scaled, f"Scaled from {reference} processes", up_to=Origin.TYPED)


def fit_to_length(draft: Draft) -> None:
    """Drops and a warm-up that fit into the run, where they were written for a longer one."""
    solver, fitted = draft.cfg.SOLVER, dict[str, Any]()
    length = solver.MAX_ITER
    if any(step >= length for step in solver.STEPS):
        fitted[DROPS] = _drops(length)
    longest_warm_up = length / 2 if draft.origin(WARM_UP) <= Origin.SHIPPED else length
    if longest_warm_up < solver.WARMUP_ITERS:
        fitted[WARM_UP] = length // 10
    # A user's own values give way only to a typed length that ends the run before them.
    up_to = Origin.FILE if draft.origin(LENGTH) == Origin.TYPED else Origin.SHIPPED
    draft.suggest(fitted, f"Fitted to {length} steps", up_to)


def fit_to_epochs(draft: Draft, epochs: float, images: int) -> None:
    """A whole schedule that shows each of ``images`` ``epochs`` times."""
    solver = draft.cfg.SOLVER
    epoch = images / solver.IMS_PER_BATCH
    length = math.ceil(epochs * epoch)
    period = math.ceil(max(epoch, length / 5))
    schedule = {
        LENGTH: length,
        DROPS: _drops(length),
        WARM_UP: min(solver.WARMUP_ITERS, length // 10),
        "SOLVER.CHECKPOINT_PERIOD": min(solver.CHECKPOINT_PERIOD or period, period),
        "TEST.EVAL_PERIOD": period,
    }
    draft.suggest(schedule, f"For {epochs:g} epochs of {images:,} images", up_to=Origin.RUN)


def _drops(length: int) -> list[int]:
    return sorted({round(share * length) for share in _DROP_SHARES} - {0, length})


def check(cfg: CfgNode) -> None:
    solver = cfg.SOLVER
    try:
        build_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(1)], lr=solver.BASE_LR))
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{RATE} {solver.BASE_LR}, {DROPS} {solver.STEPS} and {LENGTH} {solver.MAX_ITER} make "
            f"no {solver.LR_SCHEDULER_NAME} schedule: {error}"
        ) from None
