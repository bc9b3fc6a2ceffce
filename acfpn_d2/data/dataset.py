"""A checked dataset, and the two views of it: training's and evaluation's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

from .classes import Classes
from .fields import Id, all_plain_ints
from .findings import Findings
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

    def record(self) -> dict[str, Any]:
        """detectron2's dataset dict."""
        return {
            "file_name": self.path,
            "image_id": self.id,
            "width": self.width,
            "height": self.height,
            "annotations": [_record(one) for one in self.annotations if one.has_size],
        }

    def area_of(self, annotation: Annotation) -> float:
        if annotation.area is not None:
            return annotation.area
        if annotation.mask is not None:
            return mask_area(annotation.mask, self.width, self.height)
        return annotation.box[2] * annotation.box[3]


@dataclass
class Dataset:
    """A COCO file after :func:`read_coco`.

    Images have the file's own ids wherever pycocotools can sort them. ``own_image_ids`` leads back
    from the others.
    """

    json_file: Path
    digest: str
    image_root: Path
    photos: list[Photo] = field(default_factory=list)
    classes: Classes = field(default_factory=Classes)
    is_coco: bool = False  # official COCO, or a part of it
    own_image_ids: dict[Id, Any] = field(default_factory=dict)
    warnings: Findings = field(default_factory=Findings)
    sizeless: Findings = field(default_factory=Findings)
    maskless: Findings = field(default_factory=Findings)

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
        return [photo.record() for photo in self.photos]

    def samples(self, count: int) -> list[Photo]:
        """Photos to look at: those with a warning, then labelled ones from all over the file."""
        labelled = [photo for photo in self.photos if photo.annotations] or self.photos
        spread = labelled[:: max(len(labelled) // max(count, 1), 1)]
        doubtful = [photo for photo in self.photos if photo.doubtful]
        return list({photo.id: photo for photo in doubtful + spread}.values())[:count]

    def ground_truth(self) -> dict[str, Any]:
        """The same data in COCO's format, as pycocotools needs it."""
        category_ids = self.category_ids
        categories = zip(category_ids, self.classes.names, strict=True)
        truth: dict[str, Any] = {
            "info": {},
            "categories": [{"id": id_, "name": name} for id_, name in categories],
            "images": [
                {"id": p.id, "file_name": p.path, "width": p.width, "height": p.height}
                for p in self.photos
            ],
        }
        pairs = ((photo, one) for photo in self.photos for one in photo.annotations)
        annotations = [
            {
                "id": number,  # from 1: pycocotools takes a match with id 0 for no match
                "image_id": photo.id,
                "category_id": category_ids[one.class_index],
                "bbox": list(one.box),
                "area": photo.area_of(one),
                "iscrowd": int(one.crowd),
                "segmentation": _scored_mask(photo, one),
            }
            for number, (photo, one) in enumerate(pairs, 1)
        ]
        return {**truth, "annotations": annotations} if annotations else truth


def _record(annotation: Annotation) -> dict[str, Any]:
    record = {
        "bbox": list(annotation.box),
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": annotation.class_index,
        "iscrowd": int(annotation.crowd),
    }
    if annotation.mask is not None:
        record["segmentation"] = as_coco(annotation.mask)
    return record


def _scored_mask(photo: Photo, annotation: Annotation) -> Any:
    if annotation.mask is not None:
        return as_coco(annotation.mask)
    if annotation.crowd:  # a region to ignore, given by its box
        x, y, w, h = annotation.box
        return [[x, y, x + w, y, x + w, y + h, x, y + h]]
    return {"size": [photo.height, photo.width], "counts": [photo.height * photo.width]}
