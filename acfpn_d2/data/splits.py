"""A config's datasets: are they there, and do they suit the model?"""

import logging
import math
import os
from collections.abc import Iterable, Mapping

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils.file_io import PathManager

from ..errors import InputError
from ..modeling.detectors import head_key, head_setting
from .catalog import HELD_OUT, Provenance, classes_of, register, registered_dataset
from .classes import Classes
from .dataset import Dataset
from .hold_out import hold_out
from .overlap import is_training_set, leaked_images
from .resize import unusual_shrinking
from .sources import path_and_choices, read_dataset
from .summary import (
    crowded_images,
    headline,
    invisible_objects,
    require_objects,
    untrainable_classes,
)
from .tiling import tile_side

logger = logging.getLogger(__name__)


def is_file_name(name: str) -> bool:
    """A dataset may be named by its path, so that a run's config is all that a rerun needs."""
    return os.path.isabs(name) or name.lower().endswith(".json")


def short_name(name: str) -> str:
    if not is_file_name(name):
        return name
    path, choices = path_and_choices(name)
    return "_".join([path.stem, *choices])


def open_datasets(cfg: CfgNode, train: bool, earlier: Mapping[str, Provenance]) -> list[str]:
    """Read the datasets named by file, and look for the others' files. One error tells all.

    Args:
        train: open the training sets too.
        earlier: a checkpoint's datasets, for the names that only its own program registered, and
            for the images that it held out.

    Returns:
        The datasets' names.
    """
    holds_out = HELD_OUT in cfg.DATASETS.TEST
    image_roots, reports = _image_roots(cfg, train or holds_out), []
    for name, image_root in image_roots.items():
        if name == HELD_OUT:
            continue
        labels = name if is_file_name(name) else None
        if labels is None and name not in DatasetCatalog and "images" in earlier.get(name, {}):
            labels, image_root = earlier[name]["labels"], earlier[name]["images"]
        try:
            if labels is None:
                _require_files(name)
            else:
                dataset = read_dataset(labels, image_root, masks=train and cfg.MODEL.MASK_ON)
                logger.info(headline(dataset))
                register(name, dataset)
        except InputError as error:
            reports.append(str(error))
    if reports:
        raise InputError("\n".join(reports))
    if holds_out:
        keys = earlier.get(HELD_OUT, {}).get("held_out")
        register(HELD_OUT, draw_held_out(cfg, cfg.DATASETS.VAL_SPLIT, keys))
    return list(image_roots)


def draw_held_out(cfg: CfgNode, share: float, earlier: list[str] | None = None) -> Dataset:
    """Of training sets that are open. It is empty if they can't spare an image."""
    datasets = {name: registered_dataset(name) for name in cfg.DATASETS.TRAIN}
    if not datasets or None in datasets.values():
        raise InputError(
            "--val-split holds out images of --train-data, or of sets that "
            f"acfpn_d2.register_dataset has read, but DATASETS.TRAIN is {list(datasets)}."
        )
    return hold_out(HELD_OUT, list(filter(None, datasets.values())), share, earlier)


def _image_roots(cfg: CfgNode, train: bool) -> dict[str, str]:
    wanted = [(name, cfg.DATASETS.TRAIN_IMAGES) for name in cfg.DATASETS.TRAIN if train]
    wanted += [(name, cfg.DATASETS.TEST_IMAGES) for name in cfg.DATASETS.TEST]
    if cfg.DATASETS.TEST_IMAGES and not cfg.DATASETS.TEST:
        raise InputError(f"The image folder {cfg.DATASETS.TEST_IMAGES} needs --val-data too.")
    image_roots: dict[str, str] = {}
    for name, image_root in wanted:
        earlier = image_roots.get(name)
        if image_root and not is_file_name(name):
            raise InputError(
                f"The image folder {image_root} needs its labels, but the dataset is {name}. "
                "Give --train-data or --val-data too."
            )
        if earlier and image_root and earlier != image_root:
            raise InputError(f"{name} has two image folders. Use a copy of it for one of them.")
        image_roots[name] = earlier or image_root
    return image_roots


def _require_files(name: str) -> None:
    if name not in DatasetCatalog:
        raise InputError(
            f"No dataset is registered as {name!r}. Give your labels with --train-data or "
            "--val-data, name the module that registers it with --import, or call "
            "acfpn_d2.register_dataset."
        )
    metadata = MetadataCatalog.get(name)
    for path in (metadata.get("json_file"), metadata.get("image_root")):
        if isinstance(path, str) and not PathManager.exists(path):
            raise InputError(
                f"Dataset {name} needs {path}, which does not exist. Point DETECTRON2_DATASETS to "
                "the folder that holds coco/, or give your own with --train-data and --val-data."
            )


def check_train_set(cfg: CfgNode, name: str) -> None:
    dataset = registered_dataset(name)
    if dataset is None:
        return
    masks, source = cfg.MODEL.MASK_ON, dataset.source.name
    _require_usable(cfg, dataset)
    require_objects(dataset, masks)
    if left_out := dataset.left_out(masks):
        logger.warning(f"Left out of training:\n{left_out.render(source)}")
        logger.debug(left_out.render(source, shown=None))
    if untrainable := untrainable_classes(dataset, masks):
        logger.warning(untrainable.render(source))


def check_object_sizes(cfg: CfgNode, name: str) -> None:
    if dataset := registered_dataset(name):
        sides = cfg.INPUT.MIN_SIZE_TRAIN
        short = sides if isinstance(sides, int) else max(sides)
        if fault := invisible_objects(dataset, short, cfg.INPUT.MAX_SIZE_TRAIN, tile_side(cfg)):
            raise InputError(fault)


def report_overlap(cfg: CfgNode) -> None:
    if leaked := leaked_images(cfg):
        logger.info(
            f"Left out of training, as they are validation images or copies of them: "
            f"{len(leaked):,}, such as {min(leaked)}"
        )
    for name in cfg.DATASETS.TEST:
        if is_training_set(cfg, name):
            logger.info(f"{short_name(name)} is the training set, so its scores will flatter.")


def check_test_set(cfg: CfgNode, name: str, model: Classes) -> None:
    """Refuse a set with objects that the model has no class for."""
    listed = labelled = classes_of(name)
    if dataset := registered_dataset(name):
        _require_usable(cfg, dataset)
        used = sorted({one.class_index for one in dataset.annotations()})
        labelled = listed.select(listed.names[index] for index in used)
    count_key, count = head_key(cfg, "NUM_CLASSES"), head_setting(cfg, "NUM_CLASSES")
    if not model and count != len(listed):
        raise InputError(
            f"{name} has {len(listed)} classes, but {count_key} is {count}. "
            "Name the model's classes in MODEL.CLASS_NAMES."
        )
    if model and (unknown := labelled.without(model)):
        raise InputError(
            f"{name} has objects of {unknown}, but the model's classes are {model}. "
            "Classes are matched by name: rename or remove them."
        )


def warn_of_crowded_images(cfg: CfgNode, name: str) -> None:
    dataset, limit = registered_dataset(name), cfg.TEST.DETECTIONS_PER_IMAGE
    if dataset and (crowded := crowded_images(dataset, limit, tile_side(cfg))):
        logger.warning(crowded.render(dataset.source.name))


def warn_of_large_images(cfg: CfgNode, name: str) -> None:
    if (largest := largest_image([name])) and (warning := unusual_shrinking(cfg, *largest)):
        logger.warning(f"{short_name(name)}: {warning}")


def largest_image(names: Iterable[str]) -> tuple[int, int] | None:
    """Its width and height. None, if the datasets were registered by other code."""
    datasets = filter(None, map(registered_dataset, names))
    sizes = ((photo.width, photo.height) for one in datasets for photo in one.photos)
    return max(sizes, key=math.prod, default=None)


def _require_usable(cfg: CfgNode, dataset: Dataset) -> None:
    if cfg.MODEL.KEYPOINT_ON and dataset.bad_keypoints:
        raise dataset.bad_keypoints.refusal(dataset.source)
    if cfg.MODEL.KEYPOINT_ON and dataset.object_count:
        count, names = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS, cfg.MODEL.get("KEYPOINT_NAMES")
        own = list(dataset.keypoint_names)
        if len(own) != count or (names and own != list(names)):
            raise InputError(
                f"MODEL.KEYPOINT_ON is True, but the keypoints of {dataset.source} are "
                f"{own or 'missing'}, and the model has {list(names or ()) or count}. Give every "
                "set the same ones in the same order, or set MODEL.KEYPOINT_ON False."
            )
        if len(sigmas := cfg.TEST.KEYPOINT_OKS_SIGMAS) != count and (sigmas or count != 17):
            raise InputError(
                f"TEST.KEYPOINT_OKS_SIGMAS is {sigmas}, but there are {count} keypoints."
            )
    if dataset.too_many_left_out(cfg.MODEL.MASK_ON):
        raise dataset.left_out(cfg.MODEL.MASK_ON).refusal(dataset.source)
