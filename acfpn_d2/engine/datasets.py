"""A config's datasets: are they there, and do they suit the model?"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils.file_io import PathManager

from ..data import Dataset, read_coco, registered_dataset
from ..data.catalog import register_dataset
from ..data.summary import crowded_images, headline, untrainable_classes
from ..errors import InputError
from ..modeling.detectors import head_key, head_setting
from .weights import Weights

logger = logging.getLogger(__name__)


def is_file_name(name: str) -> bool:
    """A dataset may be named by its JSON file, so that a run's config is all that a rerun needs."""
    return os.path.isabs(name) or name.lower().endswith(".json")


def short_name(name: str) -> str:
    return Path(name).stem if is_file_name(name) else name


def open_datasets(cfg: CfgNode, *, train: bool = True, decode: bool | None = None) -> None:
    """Read the datasets named by file, and look for the others' files. One error tells all."""
    wanted = [(name, cfg.DATASETS.TRAIN_IMAGES) for name in cfg.DATASETS.TRAIN if train]
    wanted += [(name, cfg.DATASETS.TEST_IMAGES) for name in cfg.DATASETS.TEST]
    image_roots: dict[str, str] = {}
    for name, image_root in wanted:
        earlier = image_roots.get(name)
        if image_root and not is_file_name(name):
            raise InputError(
                f"The image folder {image_root} needs its JSON file, but the dataset is {name}. "
                "Give --train-data or --val-data too."
            )
        if earlier and image_root and earlier != image_root:
            raise InputError(f"{name} has two image folders. Use a copy of it for one of them.")
        image_roots[name] = earlier or image_root

    reports = []
    for name, image_root in image_roots.items():
        try:
            if is_file_name(name):
                dataset = read_coco(name, image_root, masks=cfg.MODEL.MASK_ON, decode=decode)
                logger.info(headline(dataset))
                register_dataset(name, dataset)
            else:
                _require_files(name)
        except InputError as error:
            reports.append(str(error))
    if reports:
        raise InputError("\n".join(reports))


def _require_files(name: str) -> None:
    if name not in DatasetCatalog:
        raise InputError(
            f"No dataset is registered as {name!r}. Give a COCO JSON file with --train-data or "
            "--val-data, or call acfpn_d2.register_coco."
        )
    metadata = MetadataCatalog.get(name)
    for path in (metadata.get("json_file"), metadata.get("image_root")):
        if isinstance(path, str) and not PathManager.exists(path):
            raise InputError(
                f"Dataset {name} needs {path}, which does not exist. Point DETECTRON2_DATASETS to "
                "the folder that holds coco/, or give your own with --train-data and --val-data."
            )


def class_names_of(name: str) -> list[str]:
    metadata = MetadataCatalog.get(name)
    if "thing_classes" not in metadata.as_dict() and name in DatasetCatalog:
        DatasetCatalog.get(name)  # detectron2's own reader fills the metadata as it loads
    return list(metadata.get("thing_classes", []))


def model_class_names(cfg: CfgNode) -> list[str]:
    """The model's classes in its own order; empty if nothing tells them."""
    if cfg.MODEL.CLASS_NAMES or not cfg.DATASETS.TRAIN:
        return list(cfg.MODEL.CLASS_NAMES)
    names = class_names_of(cfg.DATASETS.TRAIN[0])
    return names if len(names) == head_setting(cfg, "NUM_CLASSES") else []


def model_class_ids(cfg: CfgNode) -> list[Any] | None:
    """The id that the first training set gives each of the model's classes."""
    if not (cfg.DATASETS.TRAIN and cfg.MODEL.CLASS_NAMES):
        return None
    by_name = _ids_by_name(name := cfg.DATASETS.TRAIN[0])
    own = dataset.own_category_ids if (dataset := registered_dataset(name)) else {}
    ids: list[Any] = [by_name.get(one) for one in cfg.MODEL.CLASS_NAMES]
    return [own.get(one, one) for one in ids] if None not in ids else None


def class_ids_of_checkpoint(weights: Weights) -> list[Any] | None:
    """Release 0.1 stored none, but COCO's are known."""
    coco = _ids_by_name("coco_2017_train")
    if "class_ids" not in weights.extras and weights.extras["class_names"] == list(coco):
        return list(coco.values())
    return weights.extras.get("class_ids")


def _ids_by_name(dataset_name: str) -> dict[str, Any]:
    names = class_names_of(dataset_name)
    indices = MetadataCatalog.get(dataset_name).get("thing_dataset_id_to_contiguous_id")
    # Plain ints: a checkpoint with numpy's would not open without running code.
    ids = {index: int(id_) for id_, index in (indices or {}).items()}
    return {name: ids.get(index, index) for index, name in enumerate(names)}


def check_train_set(cfg: CfgNode, name: str) -> None:
    first = cfg.DATASETS.TRAIN[0]
    if class_names_of(name) != class_names_of(first):
        raise InputError(f"{name} and {first} must list the same classes in the same order.")
    dataset = registered_dataset(name)
    if dataset is None:
        return
    masks, source = cfg.MODEL.MASK_ON, dataset.json_file.name
    _require_usable(cfg, dataset)
    if not any(one.trainable(masks) for one in dataset.annotations()):
        cause = "all its annotations have iscrowd 1" if dataset.object_count else "it has no labels"
        raise InputError(f"{dataset.json_file} has nothing to train on: {cause}.")
    if left_out := dataset.left_out(masks):
        logger.warning(f"Left out of training:\n{left_out.render(source)}")
        logger.debug(left_out.render(source, shown=None))
    if untrainable := untrainable_classes(dataset, masks):
        logger.warning(untrainable.render(source))


def check_test_set(cfg: CfgNode, name: str, model_classes: Sequence[str]) -> None:
    """Refuse a set with objects that the model has no class for."""
    labelled = class_names_of(name)
    if dataset := registered_dataset(name):
        _require_usable(cfg, dataset)
        labelled = [labelled[i] for i in sorted({one.class_index for one in dataset.annotations()})]
    count_key, count = head_key(cfg, "NUM_CLASSES"), head_setting(cfg, "NUM_CLASSES")
    if not model_classes and count != len(class_names_of(name)):
        raise InputError(
            f"{name} has {len(class_names_of(name))} classes, but {count_key} is {count}. "
            "Name the model's classes in MODEL.CLASS_NAMES."
        )
    if model_classes and (unknown := [one for one in labelled if one not in model_classes]):
        raise InputError(
            f"{name} has objects of {_listed(unknown)}, but the model's classes are "
            f"{_listed(model_classes)}. Classes are matched by name: rename or remove them."
        )


def warn_of_crowded_images(cfg: CfgNode) -> None:
    for name in dict.fromkeys((*cfg.DATASETS.TEST, *cfg.DATASETS.TRAIN)):
        dataset = registered_dataset(name)
        if dataset and (crowded := crowded_images(dataset, cfg.TEST.DETECTIONS_PER_IMAGE)):
            logger.warning(crowded.render(dataset.json_file.name))


def _require_usable(cfg: CfgNode, dataset: Dataset) -> None:
    if cfg.MODEL.KEYPOINT_ON:
        raise InputError(
            f"MODEL.KEYPOINT_ON is True, but only boxes and masks are read from "
            f"{dataset.json_file}. Register it with detectron2's register_coco_instances."
        )
    if dataset.too_many_left_out(cfg.MODEL.MASK_ON):
        raise dataset.left_out(cfg.MODEL.MASK_ON).refusal(dataset.json_file)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
