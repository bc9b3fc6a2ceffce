"""Datasets in detectron2's catalogs: putting ours there, and asking about anybody's."""

import json
import logging
import os
import pickle
import tempfile
from functools import reduce
from hashlib import sha256
from typing import IO, Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils.file_io import PathManager

from ..errors import InputError
from ..modeling.detectors import head_setting
from .classes import Classes
from .dataset import Dataset
from .sources import read_dataset, splits_of, with_split

logger = logging.getLogger(__name__)

_BENCHMARKS = ("coco_20", "keypoints_coco_20", "lvis_v", "voc_20", "cityscapes_")

HELD_OUT = "held-out"  # the name of the set that DATASETS.VAL_SPLIT draws
# A `fingerprint`; `labels` and `images` where they are known; the keys of `held_out` images.
Provenance = dict[str, Any]


def register_dataset(
    name: str,
    data: str | os.PathLike[str],
    image_root: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
) -> None:
    """Read and check labels in any format, and register them under ``name``, in place of others.

    Args:
        data: a file or a folder.
        image_root: the images' folder. By default it is found from the labels' place.
        split: "train", "val" or "test", of data that has splits. By default, all of them.

    Raises:
        InputError: with every problem found.
    """
    if not split and (splits := splits_of(data)):
        logger.warning(f"{name} has all the splits of {data}: {', '.join(splits)}. Give split=.")
    register(name, read_dataset(with_split(data, split) if split else data, image_root))


def register_coco(
    name: str, json_file: str | os.PathLike[str], image_root: str | os.PathLike[str] | None = None
) -> None:
    """``register_dataset`` of a COCO file."""
    register_dataset(name, json_file, image_root)


def register(name: str, dataset: Dataset) -> None:
    if dataset.warnings:
        logger.warning(dataset.warnings.render(dataset.source.name))
    unregister(name)
    DatasetCatalog.register(name, dataset.records)
    MetadataCatalog.get(name).set(
        json_file=_GroundTruthFile(dataset),
        image_root=str(dataset.image_root),
        evaluator_type="coco",
        thing_classes=list(dataset.classes.names),
        thing_dataset_id_to_contiguous_id={id_: i for i, id_ in enumerate(dataset.category_ids)},
    )
    if points := dataset.keypoints:
        pairs = list(points.flip_pairs or ())
        MetadataCatalog.get(name).set(keypoint_names=list(points.names), keypoint_flip_map=pairs)


def unregister(name: str) -> None:
    DatasetCatalog.pop(name, None)
    MetadataCatalog.pop(name, None)


def registered_dataset(name: str) -> Dataset | None:
    """The dataset behind ``name``, if it came through our reader."""
    json_file = MetadataCatalog.get(name).get("json_file")
    return json_file.dataset if isinstance(json_file, _GroundTruthFile) else None


def is_benchmark(name: str) -> bool:
    """Published scores on such a set were made with detectron2's defaults, so those stay."""
    dataset = registered_dataset(name)
    return dataset.is_coco if dataset else name.startswith(_BENCHMARKS)


def classes_of(name: str) -> Classes:
    if dataset := registered_dataset(name):
        return dataset.classes
    metadata = MetadataCatalog.get(name)
    if "thing_classes" not in metadata.as_dict() and name in DatasetCatalog:
        DatasetCatalog.get(name)  # detectron2's own reader fills the metadata as it loads
    names = tuple(map(str, metadata.get("thing_classes", ())))
    return Classes(names, tuple(scored_ids(name)))


def scored_ids(name: str) -> list[int]:
    """Each class's id in the labels that an evaluator reads."""
    metadata = MetadataCatalog.get(name)
    indices = metadata.get("thing_dataset_id_to_contiguous_id", {})
    # Plain ints: a checkpoint with numpy's would not open without running code.
    ids = {index: int(id_) for id_, index in indices.items()}
    return [ids.get(index, index) for index in range(len(metadata.get("thing_classes", ())))]


def training_classes(cfg: CfgNode) -> Classes:
    return reduce(Classes.joined, map(classes_of, cfg.DATASETS.TRAIN), Classes())


def model_classes(cfg: CfgNode) -> Classes:
    """``MODEL.CLASS_NAMES``, or else the training sets' classes if the model has as many."""
    names, count = tuple(cfg.MODEL.CLASS_NAMES), head_setting(cfg, "NUM_CLASSES")
    if names and len(names) != count:
        raise InputError(f"MODEL.CLASS_NAMES has {len(names)} names, but the model has {count}.")
    classes = Classes(names) or training_classes(cfg)
    return classes if len(classes) == count else Classes()


def provenance(name: str) -> Provenance:
    """Where a dataset comes from. The fingerprint changes with its labels, not its place."""
    if dataset := registered_dataset(name):
        sizes = [os.path.getsize(photo.path) for photo in dataset.photos]
        places: Provenance = {
            "labels": str(dataset.source),
            "images": str(dataset.given_root or ""),
        }
        if dataset.held_out:
            places = {"held_out": dataset.held_out}
        content = f"{dataset.digest} {sizes}".encode()
    elif file := MetadataCatalog.get(name).get("json_file"):
        with PathManager.open(str(file), "rb") as stream:
            places, content = {"labels": str(file)}, stream.read()
    else:
        records = DatasetCatalog.get(name)
        places, content = {}, pickle.dumps(records if isinstance(records, list) else name)
    return {**places, "fingerprint": sha256(content).hexdigest()[:16]}


class _GroundTruthFile(os.PathLike[str]):
    """A path to the normalised labels, so that any COCO evaluator scores what training saw.

    The file is temporary, so it can't go stale, and is written when the path is first used.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._file: IO[str] | None = None

    def __fspath__(self) -> str:
        if self._file is None:
            file = tempfile.NamedTemporaryFile("w", suffix=".json")  # noqa: SIM115
            file.write(json.dumps(self.dataset.ground_truth()))
            file.flush()
            self._file = file
        return self._file.name

    def __repr__(self) -> str:
        return f"<normalised {self.dataset.source}>"
