"""From a config's datasets to the samples that a model is given."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import (
    DatasetMapper,
    detection_utils,
    get_detection_dataset_dicts,
    transforms,
)

from ..errors import InputError
from .catalog import classes_of, model_classes
from .images import read_image
from .resize import InferenceResize

Record = dict[str, Any]


def training_records(cfg: CfgNode) -> Any:
    """The images that are trained on, with their objects' classes in the model's order."""
    classes, data = model_classes(cfg), cfg.DATASETS
    keypoints = cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE if cfg.MODEL.KEYPOINT_ON else 0
    sets = []
    for number, name in enumerate(data.TRAIN):
        proposals = [data.PROPOSAL_FILES_TRAIN[number]] if cfg.MODEL.LOAD_PROPOSALS else None
        without_empty = cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        records = get_detection_dataset_dicts([name], without_empty, keypoints, proposals)
        own = classes_of(name)
        if classes and own and own.names != classes.names:
            if None in (indices := own.indices_in(classes)):
                raise InputError(f"{name} has the classes {own}, but the model has {classes}.")
            records = [_renumbered(record, indices) for record in records]
        sets.append(records)
    return sets[0] if len(sets) == 1 else [record for records in sets for record in records]


def _renumbered(record: Record, indices: list[Any]) -> Record:
    objects = [{**one, "category_id": indices[one["category_id"]]} for one in record["annotations"]]
    return {**record, "annotations": objects}


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    """(H, W, C) to a model's (C, H, W)."""
    return torch.from_numpy(np.array(pixels.transpose(2, 0, 1), order="C"))


class Mapper(DatasetMapper):
    """detectron2's, with the same arguments, on our image reader and test size."""

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        options = super().from_config(cfg, is_train)
        return options if is_train else {**options, "augmentations": [InferenceResize(cfg)]}

    def __call__(self, record: Record) -> Record:
        record = copy.deepcopy(record)
        annotations = record.pop("annotations", None)
        if self.is_train and annotations is not None:
            record["annotations"] = [
                one for one in annotations if "segmentation" in one or not self.use_instance_mask
            ]
        if "sem_seg_file_name" in record or self.proposal_topk is not None:
            return super().__call__(record)  # only datasets registered by others have these

        pixels = read_image(record["file_name"], self.image_format)
        detection_utils.check_image_size(record, pixels)
        view = transforms.AugInput(pixels)
        applied = self.augmentations(view)
        record["image"] = as_tensor(view.image)
        if "annotations" in record:
            self._transform_annotations(record, applied, view.image.shape[:2])
        return record

    def or_error(self, record: Record) -> Record:
        """For a ``Loader``. The size is for detectron2's grouping by aspect ratio."""
        try:
            return self(record)
        except InputError as error:
            return {"error": error, "width": 1, "height": 1}


class Loader:
    """A loader on ``Mapper.or_error``, which raises the errors as they are.

    From a worker, torch would raise a copy that has the worker's traceback for its message.
    """

    def __init__(self, batches: Any) -> None:
        self.batches = batches
        self.dataset = batches.dataset

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[Record]]:
        for batch in self.batches:
            for sample in batch:
                if isinstance(sample.get("error"), InputError):
                    raise sample["error"]
            yield batch
