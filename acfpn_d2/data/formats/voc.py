"""Pascal VOC: an XML file for each image, and lists of their names in ``ImageSets``."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...paths import walk_files
from ..fields import as_flag
from ..findings import progress_bar
from ..locate import plain_name
from ..records import Parts, Record, Records, Unusable, numbers
from . import outlines
from .layout import NO_IMAGE, Images, by_split, split_named
from .markup import parse_xml


def root_of_list(file: str) -> Path | None:
    """The dataset that a file lists images of, if it is in ``ImageSets`` or its ``Main``."""
    folder = Path(file).parent
    folder = folder.parent if folder.name.casefold() == "main" else folder
    return folder.parent if folder.name.casefold() == "imagesets" else None


def parts(path: Path, xml_files: list[str], files: list[str]) -> Parts:
    if path.suffix.lower() == ".txt" and path.is_file():
        every = walk_files(str(root_of_list(str(path))))
        xml_files = [file for file in every if file.lower().endswith(".xml")]
        return {"": [partial(_read_lists, lists=[str(path)], xml_files=xml_files)]}
    lists: dict[str, list[str]] = {split: [] for split in ("train", "val", "test", "trainval")}
    for file in files:
        split = file.lower().endswith(".txt") and split_named(os.path.basename(file)[:-4])
        if split and root_of_list(file) and os.path.getsize(file):
            lists[split].append(file)
    if not lists["train"]:
        lists["train"] = lists["trainval"]
    if not any(lists.values()):
        splits = by_split(str(path if path.is_dir() else path.parent), xml_files)
        return {split: [partial(read, files=some)] for split, some in splits.items()}

    found: Parts = {
        split: [partial(_read_lists, lists=some, xml_files=xml_files)]
        for split, some in lists.items()
        if some
    }
    every_list = [file for split in ("train", "val", "test") for file in lists[split]]
    listed = set(_listed(Records(path, path, None), every_list, xml_files))
    if others := [file for file in xml_files if file not in listed]:
        found[""] = [partial(read, files=others, alone=False)]
    return found


def _read_lists(records: Records, lists: Sequence[str], xml_files: Sequence[str]) -> None:
    read(records, _listed(records, lists, xml_files), alone=False)


def _listed(records: Records, lists: Sequence[str], xml_files: Sequence[str]) -> list[str]:
    found: set[str] = set()
    for file in lists:
        root = f"{root_of_list(file)}{os.sep}"
        # A name is a path from Annotations/, whatever that folder is called.
        by_name = {
            plain_name(xml[len(root) : -4].partition(os.sep)[2]): xml
            for xml in xml_files
            if xml.startswith(root)
        }
        with records.reading(records.place(file)):
            for where, line in records.lines_of(file):
                name = plain_name(line.replace("\\", "/"))
                if xml := by_name.get(name) or by_name.get(os.path.splitext(name)[0]):
                    found.add(xml)
                elif not line.startswith("#"):
                    advice = "Each line names an XML file. Add that file, or remove the line."
                    records.problems.add(f"{where} lists {line!r}, which has no labels", advice)
    return sorted(found)


def read(records: Records, files: Sequence[str], alone: bool = True) -> None:
    """``alone``: no other split has its images in the same folder."""
    images = Images(records)
    for file in progress_bar(files, desc="Reading labels"):
        with records.reading(place := records.place(file)):
            root = parse_xml(records.bytes_of(file))
            if root.tag != "annotation":
                raise Unusable(f"is <{root.tag}>, not <annotation>")
            named = (root.findtext("filename") or "").strip()
            if (image := images.of(file, named)) is None:
                raise Unusable(f"has no image, such as {named or 'one of its name'}", NO_IMAGE)
            size = root.findtext("size/width"), root.findtext("size/height")
            image_id = records.add_image(place, image, *size)
            objects = list(root.iter("object"))
            in_cells = _counts_pixels(objects)
            for one in objects:
                with records.reading(where := f"{place}, line {one.line}"):
                    fields = _read(one, in_cells)
                    records.add_object(where, image_id, one.findtext("name"), **fields)
    if alone and len(files) > 1:
        images.warn_of_unlabelled()


def _counts_pixels(objects: list[Any]) -> bool:
    """VOC numbers pixels from 1, and a box includes its last. Fractions can only be edges."""
    texts = (side.text or "" for one in objects for side in one.iterfind("bndbox/*"))
    return not any(text.replace(",", ".").partition(".")[2].strip("0 \t\r\n") for text in texts)


def _read(one: Any, in_cells: bool) -> Record:
    boxes = one.findall("bndbox")
    if len(boxes) != 1:
        raise Unusable(f"has {len(boxes)} <bndbox>, not one")
    x1, y1, x2, y2 = numbers([boxes[0].findtext(side) for side in ("xmin", "ymin", "xmax", "ymax")])
    if x2 < x1 or y2 < y1:
        raise Unusable("has a box that ends before it starts", "xmin and ymin are the smaller.")
    if not in_cells and max(x2, y2) <= 1:
        raise Unusable("has a box in fractions of the image's size", "VOC's boxes are in pixels.")
    flag = one.findtext("difficult", "")
    if (difficult := as_flag(flag.replace("Unspecified", ""))) is None:
        raise Unusable(f"has <difficult> {flag!r}", "It is 1 for an object to ignore, or 0.")
    attributes = {a.findtext("name"): a.findtext("value") for a in one.iterfind("attributes/*")}
    (degrees,) = numbers([attributes.get("rotation", 0)])  # CVAT's
    box = outlines.box_turned_in_place(x1 - in_cells, y1 - in_cells, x2, y2, degrees)
    fields = {"bbox": box, "iscrowd": int(difficult)}
    if (polygon := one.find("polygon")) is not None:  # Roboflow's: x1, y1, x2, ...
        values = [value.text for value in polygon.iter() if not len(value)]
        fields["segmentation"] = [outlines.polygon([*zip(values[::2], values[1::2], strict=True)])]
    return fields
