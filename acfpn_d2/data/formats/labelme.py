"""LabelMe: a JSON file for each image. Coordinates are pixels from the image's corner."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..embedded import decode_picture, extract
from ..findings import progress_bar
from ..locate import image_path, is_image
from ..records import Record, Records, Unusable, numbers
from . import outlines
from .layout import NO_IMAGE, Images, stem_of

_NO_OBJECTS = ("__ignore__", "_background_")  # as in LabelMe's own conversions


def read(records: Records, files: Sequence[str]) -> None:
    images = Images(records)
    for file in progress_bar(files, desc="Reading labels"):
        with records.reading(place := records.place(file)):
            content = json.loads(records.bytes_of(file))
            size = content.get("imageWidth"), content.get("imageHeight")
            shapes, image = content["shapes"], _image(images, file, content)
            _read_shapes(records, place, records.add_image(place, image, *size), shapes, size)
    if len(files) > 1:
        images.warn_of_unlabelled()


def _image(images: Images, file: str, content: Record) -> str:
    named, embedded = content.get("imagePath") or "", content.get("imageData")
    # LabelMe shows the embedded picture, so after a renaming the name may be of another one.
    if not embedded or stem_of(named.replace("\\", "/")) == stem_of(file):
        beside = image_path(images.records.image_root or os.path.dirname(file), named)
        is_there = is_image(beside) and os.path.isfile(beside)
        if found := beside if is_there else images.of(file, named):
            return found
    if embedded:
        return extract(embedded, os.path.splitext(file)[0])
    raise Unusable(f"is of the image {named}, which is not there", NO_IMAGE)


def _read_shapes(
    records: Records, place: str, image_id: int, shapes: list[Record], size: tuple[Any, Any]
) -> None:
    objects = defaultdict(list)
    for number, shape in enumerate(shapes, 1):
        with records.reading(where := f"{place}, shape {number}"):
            if (label := shape["label"]) in _NO_OBJECTS:
                advice = "Such regions are not objects, and count as background."
                records.warnings.add(f"{where} is labelled {label}", advice)
            else:
                group, part = shape.get("group_id"), {"segmentation": [_outline(shape, size)]}
                objects[label, where if group is None else str(group)].append((where, part))
    for (label, _), parts in objects.items():
        with records.reading(where := parts[0][0]):
            fields = outlines.as_one([part for _, part in parts], *size)
            records.add_object(where, image_id, label, **fields)


def _outline(shape: Record, size: tuple[Any, Any]) -> Any:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    # Some tools that write this format give a rectangle all four corners.
    has_corners = kind == "rectangle" and len(points) == 4
    if has_corners or kind in ("polygon", "oriented_rectangle", "rotation"):
        return outlines.polygon(points)
    if kind not in ("rectangle", "circle", "mask"):
        outlines.refuse_shape(kind)
    if len(points) != 2:
        raise Unusable(f"is a {kind} of {len(points)} points, not 2")
    x1, y1, x2, y2 = numbers([*points[0], *points[1]])
    if kind == "rectangle":
        return outlines.rectangle(x1, y1, x2, y2)
    if kind == "circle":  # its centre, and a point on it
        radius = math.hypot(x2 - x1, y2 - y1)
        return outlines.ellipse(x1, y1, radius, radius)
    patch = np.asarray(decode_picture(shape["mask"])[1].convert("L")) > 0
    return outlines.placed_mask(patch, round(x1), round(y1), *size)
