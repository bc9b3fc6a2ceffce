"""The VGG Image Annotator's JSON and CSV exports and project files, of its versions 1 and 2."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..embedded import extract
from ..records import Record, Records, Unusable, numbers, only_class
from . import outlines

_CLASS_WORDS = ("class", "label", "category", "type", "name")
_ONLY_CLASS = "object"
_SHAPE = "region_shape_attributes"

_Region = tuple[str, int, Record]  # its place, its image's id, and its fields


def read(records: Records, file: str, attribute: str = "") -> None:
    records.listing, place = Path(file), records.place(file)
    with records.reading(place):
        in_csv = file.lower().endswith(".csv")
        regions = list((_csv_regions if in_csv else _json_regions)(records, file))
        attribute = _class_attribute(regions, attribute, place)
        for where, image_id, region in regions:
            with records.reading(where):
                name = _class(region, attribute) if attribute else _ONLY_CLASS
                fields = outlines.outlined(_outline(region["shape_attributes"]))
                records.add_object(where, image_id, name, **fields)


def _json_regions(records: Records, file: str) -> Iterator[_Region]:
    content, place = json.loads(records.bytes_of(file)), records.place(file)
    entries = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    for entry in sorted(_values(entries), key=lambda entry: entry["filename"]):
        name = path = entry["filename"]
        if embedded := entry.get("base64_img_data"):
            path = extract(embedded, os.path.join(os.path.splitext(file)[0], Path(name).stem))
        image_id = records.add_image(place, path)
        for number, region in enumerate(_values(entry.get("regions") or []), 1):
            yield f"{place}, region {number} of {name}", image_id, region


def _values(entries: Any) -> list[Any]:
    """Version 1 numbers its regions in a dict."""
    if not isinstance(entries, dict):
        return list(entries)
    return [entries[key] for key in sorted(entries, key=lambda key: (len(key), key))]


def _csv_regions(records: Records, file: str) -> Iterator[_Region]:
    text, place, ids = records.text_of(file), records.place(file), dict[str, int]()
    # A spreadsheet saves it with its locale's delimiter, which the header shows.
    if not (before := re.search(rf'(?i)([,;\t|])[ "]*{_SHAPE}', text)):
        raise Unusable(f"has no column {_SHAPE}")
    rows = csv.reader(io.StringIO(text, None), delimiter=before[1], skipinitialspace=True)
    headers = ([name.strip("# ").lower() for name in row] for row in rows)
    header = next((names for names in headers if _SHAPE in names), [])
    for row in (row for row in rows if "".join(row).strip()):
        with records.reading(where := f"{place}, line {rows.line_num}"):
            cells = dict(zip(header, map(str.strip, row), strict=False))
            if (name := cells["filename"]) not in ids:
                ids[name] = records.add_image(where, name)
            if shape := json.loads(cells[_SHAPE] or "{}"):
                attributes = json.loads(cells.get("region_attributes") or "{}")
                yield where, ids[name], {"shape_attributes": shape, "region_attributes": attributes}


def _class_attribute(regions: list[_Region], chosen: str, place: str) -> str:
    """VIA has no classes, only attributes that the user names. "" if there are none."""
    given = (region.get("region_attributes") or {} for _, _, region in regions)
    used = sorted({name for one in given for name, value in one.items() if value not in ("", {})})
    likely = [name for name in used if name.casefold().strip() in _CLASS_WORDS]
    fitting = [name for name in used if name == chosen] if chosen else likely or used
    if len(fitting) > 1 or (chosen and not fitting):
        raise Unusable(
            f"has the region attributes {used}" + (chosen and f", but no {chosen!r}"),
            f"Add the one that has the class to the data's name: {place}#ATTRIBUTE",
        )
    return "".join(fitting)


def _class(region: Record, attribute: str) -> Any:
    value = (region.get("region_attributes") or {}).get(attribute)
    if not isinstance(value, dict):
        return value
    return only_class([name for name, is_ticked in value.items() if is_ticked])


def _outline(shape: Record) -> outlines.Polygon:
    def values(*names: str) -> list[float]:
        return numbers([shape[name] for name in names])

    if (kind := shape["name"]) == "polygon":
        return outlines.polygon([*zip(shape["all_points_x"], shape["all_points_y"], strict=True)])
    if kind == "rect":
        x, y, width, height = values("x", "y", "width", "height")
        return outlines.rectangle(x, y, x + width, y + height)
    if kind == "circle":
        return outlines.ellipse(*values("cx", "cy", "r", "r"))
    if kind == "ellipse":
        return outlines.ellipse(*values("cx", "cy", "rx", "ry"), *numbers([shape.get("theta", 0)]))
    outlines.refuse_shape(kind)
