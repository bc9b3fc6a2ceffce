"""detectron2's DatasetMapper on our image reader, with classes in the model's order."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper, detection_utils, transforms

from .images import read_image


class Mapper(DatasetMapper):
    """Takes ``DatasetMapper``'s arguments.

    Attributes:
        class_map: the model's index for each of the dataset's classes, where the two differ.
    """

    class_map: Sequence[int] | None = None

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        record = copy.deepcopy(record)
        annotations = record.pop("annotations", None)
        if self.is_train and annotations is not None:
            record["annotations"] = [
                one for one in annotations if "segmentation" in one or not self.use_instance_mask
            ]
            if self.class_map is not None:
                for one in record["annotations"]:
                    one["category_id"] = self.class_map[one["category_id"]]
        if "sem_seg_file_name" in record or self.proposal_topk is not None:
            return super().__call__(record)  # only datasets registered by others have these

        pixels = read_image(record["file_name"], self.image_format)
        detection_utils.check_image_size(record, pixels)
        view = transforms.AugInput(pixels)
        applied = self.augmentations(view)
        record["image"] = torch.from_numpy(np.array(view.image.transpose(2, 0, 1), order="C"))
        if "annotations" in record:
            self._transform_annotations(record, applied, view.image.shape[:2])
        return record
