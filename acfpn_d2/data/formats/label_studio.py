"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's size."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..locate import is_image
from ..records import Record, Records, Unusable, numbers, only_class
from . import outlines

_GEOMETRY = {"x", "points", "rle", "vertices", "imageDataURL"}


class _Object(NamedTuple):
    place: str
    name: Any
    control: str
    shapes: list[Record]

    def is_outlined_by(self, other: "_Object") -> bool:
        """Label Studio's converter makes a rectangle of each COCO object, and then its polygons."""
        stem = self.control.removesuffix("_rectangles")
        if stem == self.control or (other.control, other.name) != (f"{stem}polygons", self.name):
            return False
        x, y, width, height = self.shapes[0]["bbox"]
        u, v, across, down = other.shapes[0]["bbox"]
        return x <= u + across / 2 <= x + width and y <= v + down / 2 <= y + height


def read(records: Records, file: str) -> None:
    records.listing, place = Path(file), records.place(file)
    with records.reading(place):
        for number, task in enumerate(json.loads(records.bytes_of(file)), 1):
            with records.reading(where := f"{place}, task {task.get('id', number)}"):
                _read_task(records, where, task)


def _read_task(records: Records, where: str, task: Record) -> None:
    regions = _regions(task) if "data" in task else _short_regions(task)
    if regions is None:
        advice = "Tasks that were skipped or not labelled are left out."
        records.warnings.add(f"{where} has no annotation", advice)
        return
    first = next(iter(regions), {})
    size = first.get("original_width"), first.get("original_height")
    image_id = records.add_image(where, _file_name(task.get("data", task)), *size)
    objects: list[_Object] = []
    for number, region in enumerate(regions, 1):
        with records.reading(place := f"{where}, region {number}"):
            names = [name for key in region if key.endswith("labels") for name in region[key]]
            one = _Object(place, only_class(names), region.get("from_name", ""), [_shape(region)])
            if objects and objects[-1].is_outlined_by(one):
                objects[-1].shapes.extend(one.shapes)
            else:
                objects.append(one)
    for place, name, _, shapes in objects:
        fields = outlines.as_one(shapes, *size) if len(shapes) > 1 else shapes[0]
        with records.reading(place):
            records.add_object(place, image_id, name, **fields)


def _regions(task: Record) -> list[Record] | None:
    given = task.get("annotations", task.get("completions")) or []
    done = [one for one in given if not (one.get("was_cancelled") or one.get("skipped"))]
    if len(done := [one for one in done if one.get("ground_truth")] or done) > 1:
        raise Unusable(
            f"has {len(done)} annotations", "Mark one as the ground truth, or delete the others."
        )
    if not done:
        return None
    # A shape and its class may be two results with one id.
    regions: dict[Any, Record] = defaultdict(dict)
    for number, result in enumerate(done[0]["result"]):
        more = {k: v for k, v in result.items() if k.startswith(("original_", "from_name"))}
        regions[result.get("id", number)].update(result.get("value", {}), **more)
    return [region for region in regions.values() if _GEOMETRY & region.keys()]


def _short_regions(task: Record) -> list[Record] | None:
    if not task.get("annotation_id", True):
        return None
    listed = (one for value in task.values() if isinstance(value, list) for one in value)
    return [one for one in listed if isinstance(one, dict) and _GEOMETRY & one.keys()]


def _file_name(data: Record) -> str:
    texts = (value for value in data.values() if isinstance(value, str))
    # A local file is named in the URL's query. Elsewhere, a query holds a signature.
    names = [text if "?d=" in text else text.partition("?")[0] for text in texts]
    if len(names := [name for name in names if is_image(unquote(name))]) != 1:
        raise Unusable(f"names {len(names)} images, not one")
    return names[0]


def _shape(region: Record) -> Record:
    width, height = numbers([region["original_width"], region["original_height"]])

    def pixels(percentages: list[Any]) -> list[float]:
        sides = (width, height)
        return [round(v * sides[i % 2] / 100, 2) for i, v in enumerate(numbers(percentages))]

    radians = math.radians(*numbers([region.get("rotation", 0)]))
    if "points" in region:
        return outlines.outlined(pixels(outlines.polygon(region["points"])))
    if "radiusX" in region:
        x, y, across, down = pixels([region[key] for key in ("x", "y", "radiusX", "radiusY")])
        return {"segmentation": [outlines.ellipse(x, y, across, down, radians)]}
    if "height" in region:  # turned about its first corner
        x, y, across, down = pixels([region[key] for key in ("x", "y", "width", "height")])
        upright = outlines.rectangle(x, y, x + across, y + down)
        return {"bbox": outlines.box_around(outlines.turned(upright, radians, x, y))}
    if "x" in region:
        outlines.refuse_shape("keypoint")
    raise Unusable(
        "is a brush mask or a vector, which is not read from this format",
        "Export brush masks as COCO.",
    )
