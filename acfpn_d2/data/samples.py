"""From a config's datasets to the samples that a model is given."""

import copy
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import (
    DatasetMapper,
    detection_utils,
    get_detection_dataset_dicts,
    transforms,
)
from torch.utils.data import get_worker_info

from ..config import assign
from ..errors import InputError
from .catalog import classes_of, model_classes
from .images import read_image
from .local_masks import LocalMasks, source_grid
from .overlap import held_out_images, leaked_images
from .resize import InferenceResize
from .window import RandomWindow, zooms

Record = dict[str, Any]
_CACHE_BYTES = 2**30


def training_records(cfg: CfgNode) -> Any:
    """The images that are trained on, with their objects' classes in the model's order."""
    classes, data = model_classes(cfg), cfg.DATASETS
    keypoints = cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE if cfg.MODEL.KEYPOINT_ON else 0
    sets, leaked = [], leaked_images(cfg) | held_out_images(cfg)
    for number, name in enumerate(data.TRAIN):
        proposals = [data.PROPOSAL_FILES_TRAIN[number]] if cfg.MODEL.LOAD_PROPOSALS else None
        without_empty = cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        records = get_detection_dataset_dicts([name], without_empty, keypoints, proposals)
        if isinstance(records, list):
            records = [one for one in records if one.get("file_name") not in leaked]
            records = [one for one in records if not _only_looks_empty(one, cfg.MODEL.MASK_ON)]
        own = classes_of(name)
        if classes and own and own.names != classes.names:
            if None in (indices := own.indices_in(classes)):
                raise InputError(f"{name} has the classes {own}, but the model has {classes}.")
            records = [_renumbered(record, indices) for record in records]
        sets.append(records)
    return sets[0] if len(sets) == 1 else [record for records in sets for record in records]


def _only_looks_empty(record: Record, masks: bool) -> bool:
    """Whether it has objects, but none to train on. It would teach them as background."""
    objects = record.get("annotations", ())
    usable = (not one.get("iscrowd") and ("segmentation" in one or not masks) for one in objects)
    return bool(objects) and not any(usable) and "sem_seg_file_name" not in record


def _renumbered(record: Record, indices: list[Any]) -> Record:
    objects = [{**one, "category_id": indices[one["category_id"]]} for one in record["annotations"]]
    return {**record, "annotations": objects}


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    """(H, W, C) to a model's (C, H, W)."""
    return torch.from_numpy(np.array(pixels.transpose(2, 0, 1), order="C"))


class Mapper(DatasetMapper):
    """detectron2's, with the same arguments, on our image reader and test size."""

    @configurable
    def __init__(self, is_train: bool, *, keep_contrast: bool = True, **options: Any) -> None:
        super().__init__(is_train, **options)
        self.keep_contrast = keep_contrast
        self.caches = isinstance(next(iter(self.augmentations.augs), None), RandomWindow)
        self._cache: dict[str, tuple[transforms.Transform, np.ndarray]] = {}
        self._cached_bytes = 0

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        if not is_train and cfg.MODEL.KEYPOINT_ON:  # it would ask the training sets for flip pairs
            assign(cfg := cfg.clone(), {"MODEL.KEYPOINT_ON": False})
        options = super().from_config(cfg, is_train)
        options["keep_contrast"] = cfg.INPUT.get("KEEP_CONTRAST", True)
        if not is_train:
            options["augmentations"] = [InferenceResize(cfg)]
        elif zooms(cfg):
            options["augmentations"] = [
                RandomWindow(cfg) if isinstance(step, transforms.ResizeShortestEdge) else step
                for step in options["augmentations"]
            ]
        return options

    def __call__(self, record: Record) -> Record:
        record = copy.deepcopy(record)
        if "sem_seg_file_name" in record or self.proposal_topk is not None:
            # Only datasets registered by others have these.
            return super().__call__(self._with_usable_objects(record))
        return self.augment(record, *self.read(record))

    def augment(self, record: Record, earlier: transforms.Transform, pixels: np.ndarray) -> Record:
        """``pixels`` are what ``earlier`` made of the photo. The record is used up."""
        record = self._with_usable_objects(record)
        view = transforms.AugInput(pixels)
        applied = transforms.TransformList([earlier, self.augmentations(view)])
        record["image"] = as_tensor(view.image)
        if "annotations" in record:
            self._transform_annotations(record, applied, view.image.shape[:2])
        return record

    def _with_usable_objects(self, record: Record) -> Record:
        annotations = record.pop("annotations", None)
        if self.is_train and annotations is not None:
            record["annotations"] = [
                one for one in annotations if "segmentation" in one or not self.use_instance_mask
            ]
        return record

    def read(self, record: Record) -> tuple[transforms.Transform, np.ndarray]:
        """The image, with no more detail than training sees, and the transform that made it so."""
        if cached := self._cache.get(record["file_name"]):
            return cached
        pixels = read_image(record["file_name"], self.image_format, self.keep_contrast)
        detection_utils.check_image_size(record, pixels)
        first = next(iter(self.augmentations.augs), None)
        shrinking = transforms.NoOpTransform()
        if isinstance(first, RandomWindow):
            shrinking = first.shrinking(*pixels.shape[:2])
            pixels = shrinking.apply_image(pixels)
        # A worker decodes while the model runs, and each would hold a copy.
        if self.caches and get_worker_info() is None and self._cached_bytes < _CACHE_BYTES:
            self._cache[record["file_name"]] = shrinking, pixels
            self._cached_bytes += pixels.nbytes
        return shrinking, pixels

    def _transform_annotations(self, record: Record, applied: Any, size: tuple[int, int]) -> None:
        objects = [one for one in record["annotations"] if not one.get("iscrowd")]
        masks = self._local_masks(record, objects, applied) if self.use_instance_mask else None
        if objects and masks is None:
            super()._transform_annotations(record, applied, size)
            return
        # With no objects too: after a crop, detectron2 would look for their masks.
        del record["annotations"]
        for one in objects:
            del one["segmentation"]
            if not self.use_keypoint:
                one.pop("keypoints", None)
            detection_utils.transform_instance_annotations(
                one, applied, size, keypoint_hflip_indices=self.keypoint_hflip_indices
            )
        found = detection_utils.annotations_to_instances(objects, size)
        if objects and masks is not None:
            found.gt_masks = masks.whole() if self.instance_mask_format == "bitmask" else masks
            if self.recompute_boxes:
                found.gt_boxes = masks.get_bounding_boxes()
        record["instances"] = detection_utils.filter_empty_instances(found)

    def _local_masks(
        self, record: Record, objects: list[Record], applied: Any
    ) -> LocalMasks | None:
        """Where detectron2 would decode RLE at the photo's size, or refuse it beside polygons."""
        masks = [one["segmentation"] for one in objects]
        counts = [mask["counts"] for mask in masks if isinstance(mask, dict)]
        if not counts or not all(isinstance(one, str | bytes) for one in counts):
            return None
        grid = source_grid(applied.transforms, record["height"], record["width"])
        return None if grid is None else LocalMasks.of(masks, applied, grid)
