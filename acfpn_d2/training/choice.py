"""With no config: the model follows the device, and the task follows the labels."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from detectron2.data import DatasetCatalog

from ..checkpoint.timm_weights import NETWORK, PRETRAINED, is_timms
from ..config import Draft, Origin
from ..config.files import find_config
from ..config.values import parse
from ..data.catalog import HELD_OUT, registered_dataset
from ..data.dataset import LEFT_OUT_SHARE
from ..data.overlap import held_out_images
from ..modeling.runnable import check_tasks

logger = logging.getLogger(__name__)

# With less time than this for each image, a CPU gets further with a network of a third the size.
_QUICK_NETWORK, _SECONDS_PER_IMAGE, _MOST_IMAGES = "convnext_pico.d1_in1k", 4, 500
_MASKS, _KEYPOINTS = "MODEL.MASK_ON", "MODEL.KEYPOINT_ON"


def asked_for(typed: Mapping[str, Any]) -> str | None:
    """The kind of model that the typed settings only make sense for."""
    if any(key.startswith("MODEL.RESNETS.") for key in typed):
        return "small"
    names_network = NETWORK in typed or is_timms(str(typed.get("MODEL.WEIGHTS")))
    return "timm" if names_network else None


def choose_model(draft: Draft, typed: Mapping[str, Any]) -> None:
    """Read a shipped config into the empty ``draft``, with no masks until the labels are known."""
    known = draft.values()
    device = parse("MODEL.DEVICE", typed.get("MODEL.DEVICE", known["MODEL.DEVICE"]), known)
    on_gpu = device.startswith("cuda") and torch.cuda.is_available()
    if kind := asked_for(typed):
        why = "your settings"
    elif on_gpu and "MODEL.WEIGHTS" not in typed:
        kind, why = "coco", "the GPU"
    elif find_spec("timm"):
        kind, why = "timm", "the GPU" if on_gpu else "the CPU"
    else:
        kind, why = "small", "want of timm, whose networks are more accurate (pip install timm)"
    draft.read(find_config(f"finetune/mask_rcnn_{kind}"))
    # The default folder is where --resume looks.
    draft.put({"OUTPUT_DIR": known["OUTPUT_DIR"], _MASKS: False}, Origin.SHIPPED)
    logger.info(f"The config is finetune/mask_rcnn_{kind}, for {why}")


def choose_network(draft: Draft) -> None:
    cfg, minutes = draft.cfg, draft.cfg.SOLVER.MINUTES
    if minutes and cfg.MODEL.DEVICE == "cpu" and cfg.MODEL.WEIGHTS == PRETRAINED:
        images = sum(len(DatasetCatalog.get(name)) for name in cfg.DATASETS.TRAIN)
        images -= len(held_out_images(cfg))
        if 60 * minutes < _SECONDS_PER_IMAGE * min(images, _MOST_IMAGES):
            why = f"For {images:,} images in {minutes:g} minutes"
            draft.suggest({NETWORK: _QUICK_NETWORK}, why, up_to=Origin.SHIPPED)


def choose_task(draft: Draft) -> None:
    _choose_masks(draft)
    _choose_keypoints(draft)
    check_tasks(draft.cfg)


def _choose_keypoints(draft: Draft) -> None:
    """Unless they are an extra that only some of the masked objects have, as in COCO."""
    datasets = list(filter(None, map(registered_dataset, draft.cfg.DATASETS.TRAIN)))
    if draft.is_chosen(_KEYPOINTS) or not any(dataset.has_keypoints for dataset in datasets):
        return
    objects = [one for dataset in datasets for one in dataset.annotations() if not one.crowd]
    lacking = sum(one.keypoints is None for one in objects)
    if draft.cfg.MODEL.MASK_ON and lacking > LEFT_OUT_SHARE * len(objects):
        logger.warning(
            f"The keypoints are not learned, as {lacking:,} of the {len(objects):,} objects have "
            f"only a mask. {_KEYPOINTS} True learns them."
        )
    else:
        draft.put({_KEYPOINTS: True}, Origin.SHIPPED)
        logger.info("The objects have keypoints, which the model learns too.")


def _choose_masks(draft: Draft) -> None:
    """If the training and the validation sets all have them."""
    if draft.is_chosen(_MASKS):
        return
    for name in (*draft.cfg.DATASETS.TRAIN, *draft.cfg.DATASETS.TEST):
        if name == HELD_OUT:  # it is a part of the others
            continue
        records = DatasetCatalog.get(name)
        objects = (one for record in records for one in record.get("annotations", ()))
        masks = [one.get("segmentation") or None for one in objects if not one.get("iscrowd")]
        # Some tools write each box as a polygon too.
        lacking = len(masks) if all(map(_is_at_most_a_box, masks)) else masks.count(None)
        if lacking > LEFT_OUT_SHARE * len(masks):
            count = f"{lacking:,} of the {len(masks):,} objects in {name} have no outline"
            logger.log(
                logging.INFO if lacking == len(masks) else logging.WARNING,
                f"The task is boxes alone, as {count}.",
            )
            return
    draft.put({_MASKS: True}, Origin.SHIPPED)
    logger.info("The task is boxes and masks, as the objects have both.")


def _is_at_most_a_box(mask: Any) -> bool:
    if not mask or isinstance(mask, dict) or len(mask) > 1:
        return not mask
    xs, ys = mask[0][0::2], mask[0][1::2]
    return len(set(xs)) == len(set(ys)) == 2 and len(set(zip(xs, ys, strict=True))) == 4
