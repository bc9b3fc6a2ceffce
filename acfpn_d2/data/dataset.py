"""A checked dataset, and the two views of it: training's and evaluation's."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

from .classes import Classes
from .fields import Id, all_plain_ints
from .findings import Findings
from .keypoints import Keypoints
from .masks import Box, Mask, as_coco, mask_area

# COCO itself has a few objects that can't be trained on. More than this share is a broken export.
LEFT_OUT_SHARE = 0.001


@dataclass(slots=True)
class Annotation:
    class_index: int
    box: Box
    mask: Mask | None
    area: float | None
    crowd: bool
    keypoints: array | None = None  # x, y and visibility for each; None if none is labelled

    @property
    def has_size(self) -> bool:
        return self.box[2] > 0 and self.box[3] > 0

    def trainable(self, masks: bool) -> bool:
        return not self.crowd and self.has_size and (self.mask is not None or not masks)


@dataclass(slots=True)
class Photo:
    id: Id
    path: str
    width: int
    height: int
    annotations: list[Annotation] = field(default_factory=list)
    doubtful: bool = False
    look: int | None = None  # a hash of its pixels, if it was decoded

    def record(self, keypoints: int = 0) -> dict[str, Any]:
        """detectron2's dataset dict, with that many keypoints for each object."""
        return {
            "file_name": self.path,
            "image_id": self.id,
            "width": self.width,
            "height": self.height,
            "annotations": [_record(one, keypoints) for one in self.annotations if one.has_size],
        }

    def area_of(self, annotation: Annotation) -> float:
        if annotation.area is not None:
            return annotation.area
        if annotation.mask is not None:
            return mask_area(annotation.mask, self.width, self.height)
        return annotation.box[2] * annotation.box[3]


@dataclass
class Dataset:
    """Labels after :func:`read_dataset`.

    Images have the file's own ids wherever pycocotools can sort them. ``own_image_ids`` leads back
    from the others.

    Attributes:
        source: what the user named.
        given_root: the images' folder, if the user named that too.
        held_out: the keys of its images, if it was drawn from training sets.
        bad_keypoints: faults that matter only to those who use the keypoints.
    """

    source: Path
    digest: str
    image_root: Path
    photos: list[Photo] = field(default_factory=list)
    classes: Classes = field(default_factory=Classes)
    is_coco: bool = False  # official COCO, or a part of it
    own_image_ids: dict[Id, Any] = field(default_factory=dict)
    warnings: Findings = field(default_factory=Findings)
    sizeless: Findings = field(default_factory=Findings)
    maskless: Findings = field(default_factory=Findings)
    keypoints: Keypoints | None = None
    bad_keypoints: Findings = field(default_factory=Findings)
    given_root: Path | None = None
    held_out: list[str] = field(default_factory=list)

    @property
    def keypoint_names(self) -> tuple[str, ...]:
        return self.keypoints.names if self.keypoints else ()

    @property
    def has_keypoints(self) -> bool:
        return bool(self.bad_keypoints) or any(one.keypoints for one in self.annotations())

    def annotations(self) -> Iterator[Annotation]:
        return (annotation for photo in self.photos for annotation in photo.annotations)

    @property
    def category_ids(self) -> list[int]:
        """The classes' own ids if pycocotools can sort them, or else a count from 1."""
        ids = list(self.classes.ids or ())
        return ids if all_plain_ints(ids) else list(range(1, len(ids) + 1))

    @property
    def object_count(self) -> int:
        return sum(len(photo.annotations) for photo in self.photos)

    def left_out(self, masks: bool) -> Findings:
        """The objects that can't be trained on."""
        findings = Findings()
        findings.extend(self.sizeless)
        if masks:
            findings.extend(self.maskless)
        return findings

    def too_many_left_out(self, masks: bool) -> bool:
        return len(self.left_out(masks)) > LEFT_OUT_SHARE * self.object_count

    def records(self) -> list[dict[str, Any]]:
        """detectron2's dataset dicts."""
        return [photo.record(len(self.keypoint_names)) for photo in self.photos]

    def samples(self, count: int) -> list[Photo]:
        """Photos to look at: those with a warning, then labelled ones from all over the file."""
        labelled = [photo for photo in self.photos if photo.annotations] or self.photos
        spread = labelled[:: max(len(labelled) // max(count, 1), 1)]
        doubtful = [photo for photo in self.photos if photo.doubtful]
        return list({photo.id: photo for photo in doubtful + spread}.values())[:count]

    def ground_truth(self) -> dict[str, Any]:
        """``as_coco`` for pycocotools' scorer, which needs a mask for every object."""
        truth = self.as_coco()
        for one, (photo, annotation) in zip(truth["annotations"], self._pairs(), strict=True):
            one["segmentation"] = one["segmentation"] or _stand_in_mask(photo, annotation)
        if not truth["annotations"]:
            del truth["annotations"]  # which tells an evaluator that there is nothing to score
        return truth

    def as_coco(self) -> dict[str, Any]:
        """The same data in COCO's format."""
        category_ids, points = self.category_ids, len(self.keypoint_names)
        shared = self.keypoints.as_coco() if self.keypoints else {}
        categories = zip(category_ids, self.classes.names, strict=True)
        return {
            "info": {},
            "licenses": [],
            "categories": [{"id": id_, "name": name, **shared} for id_, name in categories],
            "images": [
                {"id": p.id, "file_name": p.path, "width": p.width, "height": p.height}
                for p in self.photos
            ],
            "annotations": [
                {
                    "id": number,  # from 1: pycocotools takes a match with id 0 for no match
                    "image_id": photo.id,
                    "category_id": category_ids[one.class_index],
                    "bbox": list(one.box),
                    "area": photo.area_of(one),
                    "iscrowd": int(one.crowd),
                    "segmentation": [] if one.mask is None else as_coco(one.mask),
                    **_keypoint_fields(one, points),
                }
                for number, (photo, one) in enumerate(self._pairs(), 1)
            ],
        }

    def _pairs(self) -> Iterator[tuple[Photo, Annotation]]:
        return ((photo, one) for photo in self.photos for one in photo.annotations)


def _keypoint_fields(annotation: Annotation, count: int) -> dict[str, Any]:
    if not count:
        return {}
    triples = list(annotation.keypoints or [0] * 3 * count)
    triples[2::3] = visibilities = list(map(int, triples[2::3]))
    return {"keypoints": triples, "num_keypoints": sum(map(bool, visibilities))}


def _record(annotation: Annotation, keypoints: int) -> dict[str, Any]:
    record = {
        "bbox": list(annotation.box),
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": annotation.class_index,
        "iscrowd": int(annotation.crowd),
    }
    if annotation.mask is not None:
        record["segmentation"] = as_coco(annotation.mask)
    if keypoints:  # COCO numbers pixels, and detectron2 measures to their centres
        triples = _keypoint_fields(annotation, keypoints)["keypoints"]
        record["keypoints"] = [v + 0.5 * (i % 3 < 2) for i, v in enumerate(triples)]
    return record


def _stand_in_mask(photo: Photo, annotation: Annotation) -> Any:
    if annotation.crowd:  # a region to ignore, given by its box
        x, y, w, h = annotation.box
        return [[x, y, x + w, y, x + w, y + h, x, y + h]]
    return {"size": [photo.height, photo.width], "counts": [photo.height * photo.width]}
