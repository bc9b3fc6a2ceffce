"""Fitting the rate and the schedule to the batch size, the GPUs and the dataset.

Only our own recipes are scaled. What users wrote, and what a run stored, stays as it is.
"""

import math
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.solver import build_lr_scheduler

from ..checkpoint import Weights
from ..config import Draft, Origin, flatten
from ..errors import InputError
from .optimizer import is_adamw

BATCH, RATE = "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR"
LENGTH, DROPS, WARM_UP = "SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS"
MINUTES, BY_BUDGET = "SOLVER.MINUTES", "SOLVER.SET_BY_BUDGET"
SAVES, EVALUATIONS = "SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD"
# These count steps, so a run of another length may bring other values of them.
STEP_COUNTS = (LENGTH, DROPS, WARM_UP, SAVES, EVALUATIONS)
_DROP_SHARES = (2 / 3, 8 / 9)  # the paper's 60k and 80k of 90k


def keep_budget(draft: Draft, latest: Weights | None) -> None:
    """A resumed run has its budget, and the step counts that the budget has set so far."""
    if latest is None or not latest.settings.get(MINUTES):
        return
    stored = latest.settings
    goes_on = latest.steps_done < stored[LENGTH]
    # Once the run has ended, its config.yaml has the step counts, and the user may edit them.
    up_to = Origin.RUN if goes_on or draft.cfg.SOLVER.MINUTES else Origin.FILE
    kept = {key: stored[key] for key in stored[BY_BUDGET] if draft.origin(key) <= up_to}
    if goes_on and not draft.cfg.SOLVER.MINUTES and draft.origin(MINUTES) != Origin.TYPED:
        kept[MINUTES] = stored[MINUTES]
    draft.put({**kept, BY_BUDGET: stored[BY_BUDGET]}, Origin.RUN)


def require_one_length(draft: Draft, epochs: float | None) -> None:
    """A typed number of steps or epochs ends the budget of a file or of the resumed run."""
    minutes = draft.cfg.SOLVER.MINUTES
    if not 0 <= minutes < math.inf:
        raise InputError(f"{MINUTES} is {minutes}, but must be a positive number, or 0 for none.")
    given = {
        "--minutes": minutes > 0 and draft.origin(MINUTES) == Origin.TYPED,
        "--epochs": epochs is not None,
        LENGTH: draft.origin(LENGTH) == Origin.TYPED,
    }
    if len(ways := [way for way, is_given in given.items() if is_given]) > 1:
        raise InputError(f"{ways[0]} and {ways[1]} both set the run's length. Give one of them.")
    if given["--epochs"] or given[LENGTH]:
        draft.put({MINUTES: 0.0}, Origin.RUN)
    if not draft.cfg.SOLVER.MINUTES:
        draft.put({BY_BUDGET: []}, Origin.RUN)


def fit_to_batch(draft: Draft, world_size: int, epochs: float | None) -> None:
    """Keep each image's share of the update, and the number of images seen."""
    solver = draft.cfg.SOLVER
    if solver.IMS_PER_BATCH < 1:
        raise InputError(f"{BATCH} is {solver.IMS_PER_BATCH}, but must be at least 1.")
    if solver.REFERENCE_WORLD_SIZE:
        _scale_as_detectron2_does(draft, world_size)
    elif BATCH in draft.shipped:
        batch = solver.IMS_PER_BATCH
        follows_gpus = world_size < solver.RECIPE_GPUS or solver.RECIPE_GPUS == 1
        if draft.origin(BATCH) == Origin.SHIPPED and follows_gpus:
            batch = max(batch // solver.RECIPE_GPUS, 1) * world_size
        scaled = _scaled(draft, batch / draft.shipped[BATCH])
        if epochs or solver.MINUTES or draft.cfg.DATASETS.FIT_RECIPE:  # they are set anew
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
        if key == RATE:  # AdamW divides by the gradient's noise, which falls with the root
            scaled[key] = shipped[key] * (math.sqrt(factor) if is_adamw(draft.cfg) else factor)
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


def fit_to_epochs(draft: Draft, epochs: float, images: int, up_to: Origin = Origin.RUN) -> None:
    """A whole schedule that shows each of ``images`` ``epochs`` times."""
    solver = draft.cfg.SOLVER
    epoch = images / solver.IMS_PER_BATCH
    length = math.ceil(epochs * epoch)
    period = math.ceil(max(epoch, length / 5))
    schedule = {
        LENGTH: length,
        DROPS: _drops(length) if _has_drops(draft.cfg) else [],
        WARM_UP: min(solver.WARMUP_ITERS, length // 10),
        SAVES: min(solver.CHECKPOINT_PERIOD or period, period),
        EVALUATIONS: period,
    }
    kind = "tiles" if draft.cfg.INPUT.TILE else "images"
    draft.suggest(schedule, f"For {epochs:g} epochs of {images:,} {kind}", up_to)


def leave_to_budget(draft: Draft, latest: Weights | None) -> None:
    """Note which step counts the trainer will set, once it knows how long a step takes."""
    solver = draft.cfg.SOLVER
    free = [key for key in solver.SET_BY_BUDGET or STEP_COUNTS if draft.origin(key) != Origin.TYPED]
    draft.put({BY_BUDGET: free}, Origin.RUN)
    if latest is None:
        draft.put({key: 0 for key in (SAVES, EVALUATIONS) if key in free}, Origin.RUN)
    elif latest.is_ours:
        draft.put({key: latest.settings[key] for key in free}, Origin.RUN)
        had = max(latest.settings[MINUTES], latest.seconds_spent / 60)
        if latest.steps_done == solver.MAX_ITER and had < solver.MINUTES:
            draft.put({LENGTH: latest.steps_done + 1}, Origin.RUN)


def stretched(cfg: CfgNode, length: int) -> dict[str, Any]:
    """The schedule of a budget that allows for ``length`` steps."""
    free, warm_up = cfg.SOLVER.SET_BY_BUDGET, cfg.SOLVER.WARMUP_ITERS
    fitted: dict[str, Any] = {LENGTH: length}
    if DROPS in free and _has_drops(cfg):
        fitted[DROPS] = _drops(length)
    # With a margin, or each low estimate would shorten it for good.
    if warm_up > length / 8 if WARM_UP in free else warm_up >= length:
        fitted[WARM_UP] = length // 10
    return fitted


def _has_drops(cfg: CfgNode) -> bool:
    return cfg.SOLVER.LR_SCHEDULER_NAME != "WarmupCosineLR"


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
