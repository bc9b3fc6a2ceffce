"""Checked datasets in detectron2's catalogs."""

import json
import logging
import os
import tempfile
from typing import IO

from detectron2.data import DatasetCatalog, MetadataCatalog

from .dataset import Dataset
from .reader import read_coco

logger = logging.getLogger(__name__)


def register_coco(
    name: str, json_file: str | os.PathLike[str], image_root: str | os.PathLike[str] | None = None
) -> None:
    """Read and check a COCO file, and register it under ``name``, in place of an earlier one.

    Args:
        image_root: the images' folder. By default it is found from the file's place.

    Raises:
        InputError: with every problem found.
    """
    register_dataset(name, read_coco(json_file, image_root))


def register_dataset(name: str, dataset: Dataset) -> None:
    if dataset.warnings:
        logger.warning(dataset.warnings.render(dataset.json_file.name))
    unregister(name)
    DatasetCatalog.register(name, dataset.records)
    MetadataCatalog.get(name).set(
        json_file=_GroundTruthFile(dataset),
        image_root=str(dataset.image_root),
        evaluator_type="coco",
        thing_classes=dataset.class_names,
        thing_dataset_id_to_contiguous_id={id_: i for i, id_ in enumerate(dataset.category_ids)},
    )


def unregister(name: str) -> None:
    DatasetCatalog.pop(name, None)
    MetadataCatalog.pop(name, None)


def registered_dataset(name: str) -> Dataset | None:
    """The dataset behind ``name``, if it came through our reader."""
    json_file = MetadataCatalog.get(name).get("json_file")
    return json_file.dataset if isinstance(json_file, _GroundTruthFile) else None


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
        return f"<normalised {self.dataset.json_file}>"
