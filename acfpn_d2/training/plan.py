"""From a request to a plan: everything is read once, and checked before any long work."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

from detectron2.config import CfgNode

from ..checkpoint import Weights
from ..checkpoint.adoption import adopt
from ..checkpoint.fitting import require_tensors
from ..checkpoint.timm_weights import NETWORK, require_own_keys, starting_weights
from ..config import Draft, Origin, roles
from ..data import splits
from ..data.catalog import (
    HELD_OUT,
    Provenance,
    classes_of,
    model_classes,
    provenance,
    registered_dataset,
    training_classes,
)
from ..data.classes import Classes
from ..data.summary import look_alike_classes
from ..data.tile_samples import samples_in_an_epoch
from ..data.window import zooms
from ..errors import InputError
from ..modeling.detectors import head_key, head_setting
from ..modeling.runnable import make_runnable
from ..modeling.timm_network import uses_timm
from ..paths import absolute
from . import defaults, optimizer, schedule
from .choice import choose_network, choose_task
from .keypoints import fit_keypoints
from .recipe import fit_recipe, note_unchanged
from .request import Request, find_missing_config, open_config, weights_to_score
from .resume import changes_on_resume
from .run_folder import RunFolder, Stamp
from .validation import hold_out_by_default, open_data

logger = logging.getLogger(__name__)

_GATES = "SOLVER.GATE_MULTIPLIER"


@dataclass(frozen=True)
class Plan:
    """A run, with nothing left to decide.

    Attributes:
        cfg: frozen.
        datasets: by the names under which they now are in detectron2's catalogs.
        weights: those to score, to start from or, if ``first_step`` is not 0, to resume.
        changes: how the run differs from the one that it resumes, in words.
        checkpoints: those that ``OUTPUT_DIR`` held.
        started: the request's.
    """

    cfg: CfgNode
    classes: Classes
    datasets: dict[str, Provenance]
    weights: Weights | None
    first_step: int = 0
    changes: Sequence[str] = ()
    checkpoints: frozenset[Stamp] = frozenset()
    started: float = field(default_factory=monotonic)


def resolve(request: Request) -> Plan:
    """The command line and ``Trainer`` both start here. Nothing is written.

    Raises:
        InputError: if the run can't be carried out as it was asked for.
    """
    draft = open_config(request)
    plan = _plan_scoring(draft, request) if request.eval_only else _plan_training(draft, request)
    return replace(plan, started=request.started)


def _plan_training(draft: Draft, request: Request) -> Plan:
    had_config = draft.has_config
    start = None if had_config else find_missing_config(draft, request)
    draft.put_typed(request.typed)
    cfg, folder = draft.cfg, _settle_folder(draft)
    if request.cluster:
        request.cluster.check(cfg.MODEL.DEVICE)
        if request.cluster.machine_rank == 0:
            folder.require_idle()
    if not request.resume:
        folder.require_unused()
    checkpoints, latest = folder.checkpoints(), folder.latest()

    note_unchanged(draft)
    make_runnable(draft, latest.settings if latest else {})
    if cfg.SOLVER.AMP.ENABLED and not cfg.MODEL.DEVICE.startswith("cuda"):
        raise InputError("SOLVER.AMP.ENABLED needs a GPU. On the CPU, use MODEL.PRECISION reduced.")
    require_own_keys(draft)
    if latest and latest.is_ours:  # its config may have another since
        draft.suggest({_GATES: latest.settings[_GATES]}, "The run has", up_to=Origin.RUN)
    optimizer.check(cfg)
    zooms(cfg)  # it refuses a bad value
    schedule.keep_budget(draft, latest)
    schedule.require_one_length(draft, request.epochs)
    schedule.fit_to_batch(draft, request.world_size, request.epochs)

    weights = latest or start
    # Only a run that goes on is bound to the images that it held out.
    earlier = {
        k: v for k, v in (weights.datasets if weights else {}).items() if latest or k != HELD_OUT
    }
    names = _open_training_data(draft, request, earlier)
    if not had_config and start is None:
        names += hold_out_by_default(draft)
        choose_task(draft)
        choose_network(draft)
    fit_keypoints(draft)
    _check_training_data(cfg)
    if weights is None and cfg.MODEL.WEIGHTS:
        weights = starting_weights(draft)
    if weights:
        require_tensors(weights)
        draft.require(roles.having(weights.settings, roles.CONVENTION), "The weights need")
        if uses_timm(cfg) and (network := weights.settings.get(NETWORK)):
            draft.suggest({NETWORK: network}, "The weights need", up_to=Origin.SHIPPED)
    classes = _settle_classes(draft, weights.classes if weights else Classes())
    has_recipe, has_length = cfg.DATASETS.FIT_RECIPE, bool(request.epochs or cfg.SOLVER.MINUTES)
    fit_recipe(draft, weights, latest is not None, has_length)
    if latest is None and cfg.DATASETS.FIT_DEFAULTS:
        for name in cfg.DATASETS.TRAIN:
            splits.check_object_sizes(cfg, name)
    defaults.fit_training(draft, latest.settings if latest else None, has_recipe)
    datasets = _checked_datasets(cfg, names, classes)
    splits.report_overlap(cfg)

    if cfg.SOLVER.MINUTES:
        schedule.leave_to_budget(draft, latest)
    elif request.epochs is None:
        schedule.fit_to_length(draft)
    else:
        schedule.fit_to_epochs(draft, request.epochs, samples_in_an_epoch(cfg))
    schedule.check(cfg)

    if latest is None:
        return Plan(cfg, classes, datasets, weights, checkpoints=checkpoints)
    changes = changes_on_resume(draft, latest, datasets, request.epochs)
    return Plan(cfg, classes, datasets, latest, latest.steps_done, changes, checkpoints)


def _plan_scoring(draft: Draft, request: Request) -> Plan:
    if request.epochs is not None:
        raise InputError("--epochs would have no effect with --eval-only. Leave it out.")
    cfg = draft.cfg
    if request.cluster:
        request.cluster.check(request.typed.get("MODEL.DEVICE", cfg.MODEL.DEVICE))
    weights = weights_to_score(draft, request)
    adopt(draft, weights, request.typed, roles.Use.SCORING)
    draft.put({"MODEL.WEIGHTS": weights.source}, Origin.RUN)
    _settle_folder(draft)
    workers = min(cfg.DATALOADER.NUM_WORKERS, os.cpu_count() or 1)
    draft.suggest({"DATALOADER.NUM_WORKERS": workers}, why="", up_to=Origin.SHIPPED)

    unnamed = not cfg.MODEL.CLASS_NAMES
    with_train = unnamed and any(map(splits.is_file_name, cfg.DATASETS.TRAIN))
    open_data(draft, with_train, weights.datasets)
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty. Give your labels with --val-data.")
    if unnamed:
        _name_classes(draft, weights)
    weights = _without_unlabelled_heads(draft, weights)
    if not weights.exported:
        defaults.fit_limits(draft, cfg.DATASETS.TEST)
    classes = model_classes(cfg)
    return Plan(cfg, classes, _checked_datasets(cfg, cfg.DATASETS.TEST, classes), weights)


def _without_unlabelled_heads(draft: Draft, weights: Weights) -> Weights:
    """On data that has no masks or no keypoints at all, the rest of the model is scored."""
    cfg, state = draft.cfg, weights.state
    datasets = [one for one in map(registered_dataset, cfg.DATASETS.TEST) if one]
    heads = {
        "mask": all(a.mask is None for one in datasets for a in one.annotations()),
        "keypoint": not any(one.has_keypoints for one in datasets),
    }
    all_known = len(datasets) == len(cfg.DATASETS.TEST)
    for head, is_unlabelled in heads.items():
        key = f"MODEL.{head.upper()}_ON"
        if is_unlabelled and all_known and all(one.object_count for one in datasets):
            draft.suggest({key: False}, f"The labels have no {head}s", up_to=Origin.RUN)
        if not draft.values()[key]:
            state = {k: v for k, v in state.items() if not k.startswith(f"roi_heads.{head}_head.")}
    return replace(weights, state=state)


def _settle_folder(draft: Draft) -> RunFolder:
    # Absolute: yacs could not read back a folder named 2024 from the saved config.
    draft.put({"OUTPUT_DIR": str(absolute(draft.cfg.OUTPUT_DIR))}, Origin.RUN)
    return RunFolder(draft.cfg.OUTPUT_DIR)


def _open_training_data(
    draft: Draft, request: Request, earlier: Mapping[str, Provenance]
) -> list[str]:
    cfg = draft.cfg
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Give your labels with --train-data.")
    if "DATASETS.TRAIN" in request.typed and splits.is_file_name(cfg.DATASETS.TRAIN[0]):
        # COCO's validation set, or an earlier run's, has no bearing on the user's own data.
        others = {"DATASETS.TEST": [], "DATASETS.TEST_IMAGES": ""}
        draft.suggest(others, why="", up_to=Origin.CHECKPOINT)
    return open_data(draft, True, earlier)


def _check_training_data(cfg: CfgNode) -> None:
    for name in cfg.DATASETS.TRAIN:
        splits.check_train_set(cfg, name)
    if doubts := look_alike_classes(training_classes(cfg)):
        logger.warning(doubts.render("The training data"))
    if not cfg.DATASETS.TEST:
        logger.info("There is no validation data, so the model will not be scored.")


def _settle_classes(draft: Draft, trained: Classes) -> Classes:
    """The data's classes, in the order that the config or the weights have, if either has them."""
    cfg = draft.cfg
    if not (in_data := training_classes(cfg)):
        return model_classes(cfg)
    orders = (cfg.MODEL.CLASS_NAMES, trained.names, in_data.names)
    names = next(order for order in orders if sorted(order) == sorted(in_data.names))
    needed = {head_key(cfg, "NUM_CLASSES"): len(names), "MODEL.CLASS_NAMES": names}
    if cfg.MODEL.ROI_MASK_HEAD.get("POINT_HEAD_ON"):  # PointRend keeps a count of its own
        needed["MODEL.POINT_HEAD.NUM_CLASSES"] = len(names)
    draft.require(needed, "The data needs")
    return in_data.select(names)


def _name_classes(draft: Draft, weights: Weights) -> None:
    """For weights that don't name their classes: those of the first dataset that has as many."""
    cfg, count = draft.cfg, head_setting(draft.cfg, "NUM_CLASSES")
    for name in (*cfg.DATASETS.TRAIN[:1], cfg.DATASETS.TEST[0]):
        if len(classes := classes_of(name)) == count:
            logger.warning(f"{weights.source} names no classes. They are taken to be {name}'s.")
            draft.put({"MODEL.CLASS_NAMES": list(classes.names)}, Origin.RUN)
            return
    raise InputError(
        f"{weights.source} has {count} unnamed classes, but {name} has {len(classes)}. Give its "
        "training set with --train-data, or set MODEL.CLASS_NAMES."
    )


def _checked_datasets(
    cfg: CfgNode, names: Sequence[str], classes: Classes
) -> dict[str, Provenance]:
    for name in cfg.DATASETS.TEST:
        splits.check_test_set(cfg, name, classes)
        splits.warn_of_large_images(cfg, name)
    for name in names:
        splits.warn_of_crowded_images(cfg, name)
    return {name: provenance(name) for name in names}
