"""The one set of checks on labels: it normalises what is unambiguous and refuses the rest."""

import math
import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from ..errors import InputError
from . import keypoints
from .classes import Classes
from .conventions import box_iou, misread_convention
from .dataset import Annotation, Dataset, Photo
from .embedded import is_extracted, lasting_name
from .fields import all_plain_ints, as_flag, as_number, id_key
from .findings import Findings, progress_bar
from .images import inspect_images
from .locate import common_folder, find_image_root, image_path
from .masks import Box, UnusableMask, read_mask
from .records import WHERE, Record, Records, Unusable, in_pixels

DECODE_UP_TO = 2000  # images; a larger set would make every start wait

_NO_BOX = (math.nan,) * 4
_COCO_CLASSES = [(one["name"], one["id"]) for one in COCO_CATEGORIES if one["isthing"]]
_COCO_FILE = re.compile(r"\d{12}\.jpg$")
_BOX_ADVICE = "A bbox is [x, y, width, height] in pixels, from the object's top-left corner."
_MASK_ADVICE = (
    "MODEL.MASK_ON needs a mask for each object. Add or mend the masks, or train on boxes with "
    "MODEL.MASK_ON False."
)


def checked_dataset(records: Records, masks: bool, decode: bool | None) -> Dataset:
    """The arguments are ``read_dataset``'s."""
    if not records.is_coco_json:
        records.number_classes()
    images, categories, annotations = records.images, records.categories, records.annotations
    names = [name for image in images if isinstance(name := image.get("file_name"), str)]
    if not (images or records.problems):
        raise InputError(f"{records.source} has no labelled images.")
    dataset = Dataset(records.source, records.digest.hexdigest(), _image_root(records, names))
    dataset.warnings.extend(records.warnings)

    reader = _Reader(dataset, records)
    reader.read_categories(categories, annotations)
    classes = dataset.classes
    has_cocos_classes = list(zip(classes.names, classes.ids or (), strict=True)) == _COCO_CLASSES
    dataset.is_coco = has_cocos_classes and all(map(_COCO_FILE.search, names))
    reader.read_images(images, len(images) <= DECODE_UP_TO if decode is None else decode)
    reader.read_annotations(annotations)
    if dataset.too_many_left_out(masks):
        reader.problems.extend(dataset.left_out(masks))
    if reader.problems:
        raise reader.problems.refusal(records.source)
    return dataset


def _image_root(records: Records, names: list[str]) -> Path:
    if records.image_root:
        return records.image_root
    if records.listing is None:
        folders = {os.path.dirname(lasting_name(name)) for name in names}
        return common_folder([str(records.folder), *folders])
    if (root := records.likely_root) and any(os.path.isfile(root / name) for name in names):
        return root
    on_disk = [name for name in names if not is_extracted(name)]
    return find_image_root(records.listing, on_disk) if on_disk else records.listing.parent


class _Reader:
    """Fills a dataset list by list, and goes on after a problem so as to report them all."""

    def __init__(self, dataset: Dataset, records: Records) -> None:
        self.dataset, self.records, self.problems = dataset, records, records.problems
        self.box_advice = _BOX_ADVICE if records.is_coco_json else "Mend or remove such objects."
        # By id key. None marks a record that is already reported, so that nothing else is blamed.
        self.class_index: dict[str | None, int | None] = {}
        self.photos: dict[str | None, Photo | None] = {}
        self._by_box: dict[tuple[Any, ...], list[Any]] = defaultdict(list)

    def _by_id(self, records: list[Record], kind: str, label: str) -> dict[str, Record]:
        """The records that have an id of their own, in the order of their ids."""
        found: dict[str, Record] = {}
        advice = f"Give each {kind} an id of its own."
        for number, record in enumerate(records, 1):
            key = id_key(record.get("id"))
            if key is None:
                self.problems.add(f"{kind} no. {number} ({record.get(label)}) has no id", advice)
            elif key not in found:
                found[key] = record
            elif found[key] != record:
                both = f"{found[key].get(label)} and {record.get(label)}"
                self.problems.add(f"{kind} id {key} is used for both {both}", advice)
        if all(key.removeprefix("-").isdecimal() for key in found):
            return dict(sorted(found.items(), key=lambda item: int(item[0])))
        return found

    def read_categories(self, categories: list[Record], annotations: list[Record]) -> None:
        used = {id_key(annotation.get("category_id")) for annotation in annotations}
        by_id = self._by_id(categories, "category", "name")
        children = Counter(str(one.get("supercategory")) for one in by_id.values())
        names: list[str] = []
        own_ids = []
        for key, category in by_id.items():
            name = category.get("name")
            has_children = children[str(name)] > (category.get("supercategory") == name)
            if has_children and key not in used:
                continue  # a heading that some tools export, not a class
            name = "" if name is None else str(name).strip()
            self.class_index[key] = None
            advice = "Classes are matched by name, so give each category a name of its own."
            if not name:
                self.problems.add(f"category {key} has no name", advice)
            elif name in names:
                self.problems.add(f"category {key} repeats the name {name!r}", advice)
            else:
                self.class_index[key] = len(names)
                names.append(name)
                own_ids.append(category["id"])
        self.dataset.classes = Classes(tuple(names), tuple(own_ids))
        try:
            self.dataset.keypoints = keypoints.Keypoints.of(list(by_id.values()), annotations)
        except Unusable as error:
            self.dataset.bad_keypoints.add(f"the list of classes {error}", error.advice)

    def read_images(self, images: list[Record], decode: bool) -> None:
        by_id = self._by_id(images, "image", "file_name")
        own_ids = [image["id"] for image in by_id.values()]
        if not (all_plain_ints(own_ids) or all(isinstance(one, str) for one in own_ids)):
            self.dataset.own_image_ids = dict(zip(by_id, own_ids, strict=True))

        self.photos.update(dict.fromkeys(by_id))
        paths: dict[str, str] = {}
        for key, image in by_id.items():
            if isinstance(name := image.get("file_name"), str) and name:
                paths[key] = image_path(self.dataset.image_root, name)
            else:
                self.problems.add(f"image {key} has no file_name", "Give each image its file.")

        first_with: dict[str, str] = {}
        headers = inspect_images(list(paths.values()), decode)
        for (key, path), header in zip(paths.items(), headers, strict=True):
            image = by_id[key]
            if isinstance(header, str):
                self.problems.add(
                    f"{_image_name(image)} {header}",
                    f"Put a sound copy in {self.dataset.image_root}, or remove the record.",
                )
            elif (first := first_with.setdefault(path, key)) != key:
                both = f"{by_id[first].get(WHERE)} and {image.get(WHERE)}"
                self.problems.add(
                    f"{both if WHERE in image else f'images {first} and {key}'} are both the file "
                    f"{path}",
                    "Each record would teach the other's objects as background. Merge the records.",
                )
            else:
                photo_id = key if self.dataset.own_image_ids else image["id"]
                photo = Photo(photo_id, path, header.width, header.height, look=header.look)
                if self._size_fits(image, photo, header.orientation):
                    self.photos[key] = photo
                    self.dataset.photos.append(photo)

    def _size_fits(self, image: Record, photo: Photo, orientation: int) -> bool:
        who, width, height = _image_name(image), photo.width, photo.height
        given = as_number(image.get("width")), as_number(image.get("height"))
        if (given[0] or width, given[1] or height) != (width, height):
            turned = f" once its EXIF orientation, {orientation}, is applied"
            self.problems.add(
                f"{who} is labelled as {image.get('width')}x{image.get('height')}, but its width "
                f"and height are {width}x{height}{turned if orientation > 1 else ''}",
                "Labels must fit the upright image. Export them again with the images that were "
                "labelled, or remove an EXIF tag that the labelling tool ignored.",
            )
            return False
        size_shows_the_turn = orientation >= 5 and width != height and any(given)
        if orientation > 1 and not size_shows_the_turn:
            photo.doubtful = True
            self.dataset.warnings.add(
                f"{who} has EXIF orientation {orientation}, and is turned as a viewer turns it",
                "Nothing in the file shows whether the labels were drawn on the turned image. See "
                "them with `acfpn check-data --draw`; if they don't fit, remove the EXIF tag.",
            )
        return True

    def read_annotations(self, annotations: list[Record]) -> None:
        accepted: list[tuple[Record, Photo]] = []
        evidence = np.empty((len(annotations), 11))  # box, its mask's box, image size, area
        for record in progress_bar(annotations, desc="Checking objects"):
            image_key, class_key = id_key(record.get("image_id")), id_key(record.get("category_id"))
            photo = self.photos.get(image_key)
            if image_key not in self.photos:
                self._unlisted(record, photo, "image_id", "images")
            if class_key not in self.class_index:
                self._unlisted(record, photo, "category_id", "categories")
            if photo is not None and self.records.in_fractions:
                record = in_pixels(record, photo.width, photo.height)
            if photo is not None and (read := self._read_annotation(record, photo, class_key)):
                one, mask_box = read
                if not self.dataset.is_coco and self._is_copy(record, photo, one):
                    continue
                photo.annotations.append(one)
                size = photo.width, photo.height
                evidence[len(accepted)] = *one.box, *mask_box, *size, one.area or math.nan
                accepted.append((record, photo))
        if accepted:
            self._check_boxes(accepted, evidence[: len(accepted)])

    def _is_copy(self, record: Record, photo: Photo, one: Annotation) -> bool:
        alike = self._by_box[photo.id, one.class_index, one.box, one.crowd]
        if (one.mask, one.keypoints) not in alike:
            alike.append((one.mask, one.keypoints))
            return False
        self.dataset.warnings.add(
            f"{_name(record, photo)} is a copy of another", "Copies of a label count once."
        )
        return True

    def _unlisted(self, record: Record, photo: Photo | None, field: str, listing: str) -> None:
        self.problems.add(
            f"{_name(record, photo)} has {field} {record.get(field)!r}, which is not listed",
            f'List it under "{listing}", or remove the annotation.',
        )

    def _read_annotation(
        self, record: Record, photo: Photo, class_key: str | None
    ) -> tuple[Annotation, Box] | None:
        mask, mask_box, instead = None, _NO_BOX, ""
        try:
            mask, mask_box = read_mask(record.get("segmentation"), photo.width, photo.height)
        except UnusableMask as error:
            instead = str(error)

        given = record.get("bbox")
        box: Any = tuple(map(as_number, given)) if isinstance(given, list) else ()
        if mask is not None and (not given or box == (0, 0, 0, 0)):
            box = mask_box
        elif len(box) != 4 or None in box or box[2] < 0 or box[3] < 0:
            found = f"the bbox {given}" if given else "no bbox"
            found = instead if WHERE in record and not given else found
            self.problems.add(f"{_name(record, photo)} has {found}", self.box_advice)
            return None
        if not self.records.is_coco_json:
            box = _clipped(box, photo)

        crowd = as_flag(record.get("iscrowd"))
        if crowd is None or ("ignore" in record and as_flag(record["ignore"]) and not crowd):
            field = "iscrowd" if crowd is None else "ignore"
            self.problems.add(
                f"{_name(record, photo)} has {field} {record[field]!r}",
                "Use iscrowd 1 for a region to ignore, and iscrowd 0 for an object.",
            )
            return None

        area = as_number(record.get("area"))
        # Some tools write the image's area, a share of it, or a placeholder.
        if area and not self.dataset.is_coco and not 1 < area <= (box[2] + 2) * (box[3] + 2):
            area = None
        class_index = self.class_index.get(class_key) or 0  # a bad class is already a problem
        one = Annotation(class_index, box, mask, area if area and area > 0 else None, crowd)
        if self.dataset.keypoints:
            try:
                one.keypoints = self.dataset.keypoints.read(record.get("keypoints"))
            except Unusable as error:
                self.dataset.bad_keypoints.add(f"{_name(record, photo)} {error}", keypoints.ADVICE)
        if not crowd and not one.has_size:
            self.dataset.sizeless.add(
                f"{_name(record, photo)} has a bbox of zero size, {given}",
                "Mend or remove such objects.",
            )
        elif not crowd and mask is None:
            self.dataset.maskless.add(f"{_name(record, photo)} has {instead}", _MASK_ADVICE)
        return one, mask_box

    def _check_boxes(self, accepted: list[tuple[Record, Photo]], evidence: np.ndarray) -> None:
        boxes, mask_boxes, sizes, areas = np.split(evidence, [4, 8, 10], axis=1)
        own_boxes = self.records.is_coco_json  # the other readers make theirs in COCO's way
        if convention := own_boxes and misread_convention(boxes, sizes, mask_boxes, areas[:, 0]):
            record, photo = accepted[0]
            example = f"{_name(record, photo)} has {record.get('bbox')}"
            self.problems.add(
                f"the bbox fields seem to be {convention}: {example}",
                f"{_BOX_ADVICE} If yours are so, and only overhang their images, clip them.",
            )
            return

        corner, extent = boxes[:, :2], boxes[:, 2:]
        sized = (extent > 0).all(1)
        outside = sized & ((corner >= sizes) | (corner + extent <= 0)).any(1)
        for record, photo in (accepted[i] for i in np.flatnonzero(outside)):
            self.problems.add(
                f"{_name(record, photo)} has the bbox {record.get('bbox')}, outside its image of "
                f"{photo.width}x{photo.height}",
                self.box_advice,
            )

        # A tiny object's box and mask may differ by rounding alone.
        apart = (
            own_boxes & (box_iou(boxes, mask_boxes) < 0.25) & (abs(boxes - mask_boxes).max(1) > 3)
        )
        misfits = Findings()
        for record, photo in (accepted[i] for i in np.flatnonzero(apart & sized & ~outside)):
            photo.doubtful = True
            misfits.add(
                f"{_name(record, photo)} has a segmentation that doesn't fit its bbox",
                "Both must be in the image's pixels. See them with `acfpn check-data --draw`.",
            )
        self.dataset.warnings.extend(misfits)
        if len(misfits) > np.count_nonzero(~np.isnan(mask_boxes[:, 0])) / 2:  # a broken export
            self.dataset.maskless.extend(misfits)


def _clipped(box: Box, photo: Photo) -> Box:
    """The part in the image, if there is one. A detection never overhangs it."""
    x, y, width, height = box
    left, top = max(x, 0.0), max(y, 0.0)
    across, down = min(x + width, photo.width) - left, min(y + height, photo.height) - top
    # Rounded, or the same box would differ from format to format in its last bits.
    clipped = round(left, 6), round(top, 6), round(across, 6), round(down, 6)
    return clipped if across > 0 and down > 0 else box


def _image_name(image: Record) -> str:
    return image.get(WHERE) or f"image {id_key(image['id'])} ({image['file_name']})"


def _name(annotation: Record, photo: Photo | None) -> str:
    if WHERE in annotation:
        return annotation[WHERE]
    name = f"annotation {annotation['id']}" if "id" in annotation else "an annotation"
    return name if photo is None else f"{name} ({os.path.basename(photo.path)})"
