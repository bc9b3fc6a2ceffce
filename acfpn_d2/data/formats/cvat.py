"""CVAT's own XML for images, and where its COCO export means something else than COCO does."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..fields import as_number
from ..records import Parts, Record, Records, Unusable, numbers
from . import outlines
from .layout import split_named
from .markup import parse_xml


def subsets(file: str) -> Parts:
    """A project's export has each image's split in it. Empty: it has none, or is damaged."""
    try:
        images = parse_xml(Path(file).read_bytes()).iterfind("image")
    except (Unusable, ValueError):
        return {}
    splits = dict.fromkeys(split_named(image.get("subset", "")) for image in images)
    return {split: [partial(read, file=file, split=split)] for split in splits}


def read(records: Records, file: str, split: str | None = None) -> None:
    records.listing, place = Path(file), records.place(file)
    with records.reading(place):
        root = parse_xml(records.bytes_of(file))
        if root.find("track") is not None:
            raise Unusable("has a video's tracks", 'Export it as "CVAT for images".')
        names = [name.text or "" for name in root.iterfind("meta/*/labels/label/name")]
        for name in dict.fromkeys(names):
            records.add_class(name)
        for image in root.iterfind("image"):
            if split in (None, split_named(image.get("subset", ""))):
                with records.reading(f"{place}, line {image.line}"):
                    _read_image(records, place, image)


def _read_image(records: Records, place: str, image: Any) -> None:
    name, size = image.attrib["name"], (image.get("width"), image.get("height"))
    in_subset = f"{image.get('subset', '')}/{name}"
    folder = records.image_root or records.folder / place.rpartition("/")[0] / "images"
    name = in_subset if image.get("subset") and (folder / in_subset).is_file() else name
    image_id = records.add_image(f"{place}, line {image.line}", name, *size)
    objects = defaultdict(list)
    for number, shape in enumerate(image):
        if shape.tag != "tag":  # a label of the whole image
            group = shape.get("group_id", "0")
            objects[shape.get("label"), -number - 1 if group == "0" else group].append(shape)
    for (label, _), shapes in objects.items():
        with records.reading(where := f"{place}, line {shapes[0].line}"):
            parts = [_shape(shape, size) for shape in shapes]
            records.add_object(where, image_id, label, **outlines.as_one(parts, *size))


def _shape(shape: Any, size: tuple[Any, Any]) -> Record:
    def values(*names: str) -> list[float]:
        return numbers([shape.attrib[name] for name in names])

    (degrees,) = numbers([shape.get("rotation", 0)])
    if shape.tag == "box":
        x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
        return {"bbox": outlines.box_turned_in_place(x1, y1, x2, y2, degrees)}
    if shape.tag == "polygon":
        points = [point.split(",") for point in shape.attrib["points"].split(";")]
        return {"segmentation": [outlines.polygon(points)]}
    if shape.tag == "ellipse":
        x, y, across, down = values("cx", "cy", "rx", "ry")
        return {"segmentation": [outlines.ellipse(x, y, across, down, math.radians(degrees))]}
    if shape.tag == "mask":  # runs along the rows of its box, from a run of zeros
        left, top, width, height = map(int, values("left", "top", "width", "height"))
        runs = np.array(shape.attrib["rle"].split(","), int)
        if runs.sum() != width * height or width > 2 * int(size[0]) or height > 2 * int(size[1]):
            raise Unusable("has a mask whose runs don't fill its box")
        patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        return {"segmentation": [outlines.placed_mask(patch, left, top, *size)]}
    outlines.refuse_shape(shape.tag)


def as_cvat_means_it(annotation: Record) -> Record:
    attributes = annotation.get("attributes")
    if not isinstance(attributes, dict):
        return annotation
    # CVAT gives every shape `occluded`. Its iscrowd says only that the mask is RLE.
    if "occluded" in attributes and isinstance(annotation.get("segmentation"), dict):
        return {**annotation, "iscrowd": 0}
    degrees, given = as_number(attributes.get("rotation")), annotation.get("bbox")
    box: list[Any] = list(map(as_number, given)) if isinstance(given, list) else []
    if not degrees or len(box) != 4 or None in box or min(box[2:]) < 0:
        return annotation
    # The bbox is the rectangle before it is turned. A mask is turned already, and the checks take
    # the box around that.
    x, y, width, height = box
    upright = outlines.box_turned_in_place(x, y, x + width, y + height, degrees)
    return {**annotation, "bbox": None if annotation.get("segmentation") else upright}
