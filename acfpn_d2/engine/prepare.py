"""Completing a config from the machine, the data and the weights, before any long work.

``pinned`` names the keys that the user set for this run. They are never changed: a pinned value
that can't work is refused.
"""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import get_detection_dataset_dicts
from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.solver import build_lr_scheduler

from ..config import assign, describe, flatten
from ..errors import InputError
from ..modeling.build import RESNET_CONVENTIONS, trained_settings
from ..modeling.detectors import ACFPNRCNN, ACFPNRetinaNet, head_key, head_setting, is_a
from ..modeling.precision import reduced_dtype
from . import datasets, schedule
from .run_folder import RunFolder
from .weights import Weights, read_weights

logger = logging.getLogger(__name__)

_MODEL_SETTING = re.compile(
    r"MODEL\.(?!WEIGHTS|DEVICE|PRECISION|COMPILE)"
    r"|INPUT\.(FORMAT|M.._SIZE_TEST)|TEST\.DETECTIONS_PER_IMAGE"
)


def update(cfg: CfgNode, values: Mapping[str, Any], why: str, pinned: Collection[str] = ()) -> None:
    """Set ``values``, and say which of them are news."""
    current = flatten(cfg)
    news = {key: value for key, value in values.items() if current[key] != value}
    if clashes := {key: value for key, value in news.items() if key in pinned}:
        given = describe({key: current[key] for key in clashes})
        raise InputError(f"{why}: {describe(clashes)}. That contradicts {given}: leave it out.")
    assign(cfg, news)
    news.pop("MODEL.CLASS_NAMES", None)  # too long for a line
    if news:
        logger.info(f"{why}: {describe(news)}")


def choose_device(cfg: CfgNode, pinned: Collection[str] = ()) -> None:
    try:
        device = torch.device(cfg.MODEL.DEVICE)
    except RuntimeError:
        raise InputError(
            f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}, but must be like cpu or cuda:0."
        ) from None
    if device.type == "cuda" and 0 < torch.cuda.device_count() <= (device.index or 0):
        raise InputError(
            f"MODEL.DEVICE is {device}, but there are {torch.cuda.device_count()} GPUs."
        )
    if cfg.MODEL.DEVICE.startswith("cuda") and not torch.cuda.is_available():
        why = "No GPU was found, so this runs on the CPU"
        update(cfg, {"MODEL.DEVICE": "cpu"}, why, pinned)
    if cfg.MODEL.PRECISION == "reduced":
        dtype = reduced_dtype("reduced", cfg.MODEL.DEVICE) or torch.float32
        logger.info(f"MODEL.PRECISION reduced is {dtype} on this device")


def prepare_training(
    cfg: CfgNode, world_size: int, pinned: Collection[str] = (), epochs: float | None = None
) -> None:
    """Complete ``cfg`` in place, for a new run or for the one in ``OUTPUT_DIR``."""
    choose_device(cfg, pinned)
    _check_tasks(cfg)
    if cfg.SOLVER.AMP.ENABLED and not cfg.MODEL.DEVICE.startswith("cuda"):
        raise InputError("SOLVER.AMP.ENABLED needs a GPU. On the CPU, use MODEL.PRECISION reduced.")
    if cfg.SOLVER.IMS_PER_BATCH % world_size:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {cfg.SOLVER.IMS_PER_BATCH}, but must be a multiple of the "
            f"number of processes, {world_size}."
        )
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Give a COCO JSON file with --train-data.")
    datasets.open_datasets(cfg)
    for name in cfg.DATASETS.TRAIN:
        datasets.check_train_set(cfg, name)

    source = RunFolder(cfg.OUTPUT_DIR).latest() or cfg.MODEL.WEIGHTS
    known = read_weights(str(source)).settings if source else {}
    needed = {key: known[key] for key in RESNET_CONVENTIONS if key in known}
    update(cfg, needed, "The weights need", pinned)

    if names := datasets.class_names_of(cfg.DATASETS.TRAIN[0]):
        # Trained rows of the heads keep their classes, however the data numbers them.
        orders = (known.get("MODEL.CLASS_NAMES", []), cfg.MODEL.CLASS_NAMES, names)
        order = next(list(one) for one in orders if sorted(one) == sorted(names))
        classes = {head_key(cfg, "NUM_CLASSES"): len(order), "MODEL.CLASS_NAMES": order}
        update(cfg, classes, "The data needs", pinned)
    _check_test_sets(cfg)

    if epochs is not None:
        filtered = cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        keypoints = cfg.MODEL.KEYPOINT_ON * cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE
        images = len(get_detection_dataset_dicts(cfg.DATASETS.TRAIN, filtered, keypoints))
        fitted = schedule.for_epochs(cfg, epochs, images, pinned)
        update(cfg, fitted, f"For {epochs:g} epochs of {images:,} images")
    _check_schedule(cfg)


def prepare_evaluation(cfg: CfgNode, pinned: Collection[str] = ()) -> None:
    """Complete ``cfg`` in place. The model's settings come from its checkpoint."""
    choose_device(cfg, pinned)
    if not cfg.MODEL.WEIGHTS:
        raise InputError("There are no weights to evaluate. Give MODEL.WEIGHTS a checkpoint.")
    weights = read_weights(cfg.MODEL.WEIGHTS)
    _adopt_model_settings(cfg, weights, pinned)
    _check_tasks(cfg)
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty. Give a COCO JSON file with --val-data.")
    unnamed = not cfg.MODEL.CLASS_NAMES
    datasets.open_datasets(
        cfg, train=unnamed and any(map(datasets.is_file_name, cfg.DATASETS.TRAIN))
    )
    if unnamed:
        _name_classes(cfg, weights, pinned)
    _check_test_sets(cfg)


def prepare_prediction(cfg: CfgNode, weights: Weights, pinned: Collection[str] = ()) -> None:
    """Complete ``cfg`` in place, from the checkpoint alone."""
    if not weights.is_ours:
        raise InputError(
            f"{weights.source} holds no config, so its model is unknown. Give a checkpoint that "
            "train_net.py or acfpn_d2.Trainer saved, such as a run's model_final.pth."
        )
    choose_device(cfg, pinned)
    _adopt_model_settings(cfg, weights, pinned, quiet=True)
    _check_tasks(cfg)
    _check_test_sets(cfg)


def _adopt_model_settings(
    cfg: CfgNode, weights: Weights, pinned: Collection[str], quiet: bool = False
) -> None:
    current = flatten(cfg)
    stored = {key: value for key, value in weights.settings.items() if _MODEL_SETTING.match(key)}
    if lacking := [key for key, value in stored.items() if key not in current and value is True]:
        raise InputError(f"{weights.source} needs {lacking[0]}, which this detectron2 lacks.")
    tied = {*trained_settings(stored), *(key for key in stored if key.endswith(".NUM_CLASSES"))}
    adopted = {
        key: value
        for key, value in stored.items()
        if key in current and (key in tied or key not in pinned)
    }
    if quiet:
        assign(cfg, {key: value for key, value in adopted.items() if key not in pinned})
    update(cfg, adopted, "The checkpoint has", pinned)


def _name_classes(cfg: CfgNode, weights: Weights, pinned: Collection[str]) -> None:
    """For weights that don't name their classes: those of the first dataset that has as many."""
    count, count_key = _class_count(weights), head_key(cfg, "NUM_CLASSES")
    for name in (*cfg.DATASETS.TRAIN[:1], cfg.DATASETS.TEST[0]):
        if len(names := datasets.class_names_of(name)) == count:
            logger.warning(f"{weights.source} names no classes. They are taken to be {name}'s.")
            update(cfg, {count_key: count, "MODEL.CLASS_NAMES": names}, "It has", pinned)
            return
    raise InputError(
        f"{weights.source} has {count} unnamed classes, but {name} has {len(names)}. Give its "
        f"training set with --train-data, or set MODEL.CLASS_NAMES and {count_key}."
    )


def _class_count(weights: Weights) -> int:
    state = weights.state
    for key, scores in state.items():
        if re.search(r"box_pred.*cls_score\.bias", key):
            return len(scores) - 1  # less the background
        if key == "head.cls_score.bias":  # RetinaNet: for each anchor, the classes and 4 deltas
            return 4 * len(scores) // len(state["head.bbox_pred.bias"])
    raise InputError(
        f"{weights.source} is not a trained detector: its heads' weights are missing. Give "
        "MODEL.WEIGHTS a checkpoint, such as a run's model_final.pth."
    )


def _check_test_sets(cfg: CfgNode) -> None:
    names, count_key = datasets.model_class_names(cfg), head_key(cfg, "NUM_CLASSES")
    count = head_setting(cfg, "NUM_CLASSES")
    if names and len(names) != count:
        raise InputError(f"MODEL.CLASS_NAMES has {len(names)} names, but {count_key} is {count}.")
    for name in cfg.DATASETS.TEST:
        datasets.check_test_set(cfg, name, names)
    datasets.warn_of_crowded_images(cfg)


def _check_tasks(cfg: CfgNode) -> None:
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
    plain_rcnn = is_a(cfg, GeneralizedRCNN) and not (
        cfg.MODEL.KEYPOINT_ON or cfg.MODEL.LOAD_PROPOSALS
    )
    if cfg.TEST.AUG.ENABLED and not plain_rcnn:
        raise InputError(
            "TEST.AUG.ENABLED works only for R-CNNs without keypoints or stored proposals. "
            "Set it to False."
        )


def _check_schedule(cfg: CfgNode) -> None:
    try:
        build_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(1)], lr=cfg.SOLVER.BASE_LR))
    except (ValueError, ZeroDivisionError) as error:
        solver = cfg.SOLVER
        raise InputError(
            f"SOLVER.BASE_LR {solver.BASE_LR}, SOLVER.STEPS {solver.STEPS} and SOLVER.MAX_ITER "
            f"{solver.MAX_ITER} make no {solver.LR_SCHEDULER_NAME} schedule: {error}"
        ) from None
