"""``labels.json`` and ``counts.csv``: a job's results as other tools take them.

Both are made from one entry for each image or frame, which a stopped job keeps.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from .. import __version__
from ..data.drawing import KEYPOINT_SCORE
from ..data.fields import all_plain_ints
from ..data.formats.coco import IMAGE_ROOT, MODEL_LABELLED
from ..paths import atomic_write
from ..spreadsheet import write_csv
from .detections import Detections
from .polygons import mask_as_polygons, ring_area
from .predictor import Predictor

LABELS, COUNTS = "labels.json", "counts.csv"
_PLACE = ("image_id", "file_name", "frame")

Entry = dict[str, Any]
_Row = dict[str, Any]


def entry_of(found: Detections, rows: Sequence[_Row], file_name: str, frame: int | None) -> Entry:
    """A frame is no file that a dataset could name, so it is only counted."""
    height, width = found.size
    entry = {"file_name": file_name, "frame": frame, "classes": found.classes.tolist()}
    objects = _objects(found, rows) if frame is None else []
    return entry | {"width": width, "height": height, "objects": objects}


def _objects(found: Detections, rows: Sequence[_Row]) -> list[_Row]:
    objects = []
    for index, row in enumerate(rows):
        polygons = []
        if found.masks is not None:
            mask, box = (x[index].float().cpu().numpy() for x in (found.masks, found.boxes))
            polygons = mask_as_polygons(mask, box.astype(float))
        area = sum(ring_area(np.reshape(polygon, (-1, 2))) for polygon in polygons)
        one = {"bbox": row["bbox"], "score": row["score"], "iscrowd": 0}
        one["area"] = round(area or row["bbox"][2] * row["bbox"][3], 2)
        one["segmentation"] = polygons
        if "keypoints" in row:
            points = np.reshape(row["keypoints"], (-1, 3)).tolist()
            triples = [(x, y, 2) if score > KEYPOINT_SCORE else (0, 0, 0) for x, y, score in points]
            one["keypoints"] = [round(value, 2) for triple in triples for value in triple]
            one["num_keypoints"] = sum(seen > 0 for *_, seen in triples)
        objects.append(one)
    return objects


def write_counts(folder: Path, entries: Iterable[Entry], class_names: Sequence[str]) -> None:
    def rows() -> Iterator[list[Any]]:
        yield [*_PLACE, *(f"{name} (class)" if name in _PLACE else name for name in class_names)]
        for number, entry in enumerate(entries, 1):
            counts = Counter[int](entry["classes"])
            place = [number, entry["file_name"], entry["frame"]]
            yield [*place, *(counts[index] for index in range(len(class_names)))]

    write_csv(folder / COUNTS, rows())


def write_labels(
    folder: Path, entries: Callable[[], Iterable[Entry]], model: Predictor, root: Path
) -> None:
    """Unless there are frames alone. Images are named from ``root``."""

    def stills() -> Iterator[tuple[int, Entry]]:
        return ((id_, one) for id_, one in enumerate(entries(), 1) if one["frame"] is None)

    if next(stills(), None) is None:
        return
    categories = _categories(model)
    info = {
        "description": f"Model-labelled by acfpn_d2 {__version__}. No person has checked them.",
        MODEL_LABELLED: True,
        "threshold": model.threshold,
        IMAGE_ROOT: os.path.relpath(root.resolve(), folder.resolve()),
    }
    images = (
        {
            "id": id_,
            "file_name": os.path.relpath(entry["file_name"], root),
            "width": entry["width"],
            "height": entry["height"],
        }
        for id_, entry in stills()
    )
    objects = (
        {"image_id": id_, "category_id": categories[index]["id"], **one}
        for id_, entry in stills()
        for index, one in zip(entry["classes"], entry["objects"], strict=True)
    )
    with atomic_write(folder / LABELS) as file:
        file.write(f'{{"info": {json.dumps(info)},\n"licenses": []'.encode())
        _write_list(file, "images", images)
        _write_list(file, "annotations", ({"id": n, **one} for n, one in enumerate(objects, 1)))
        _write_list(file, "categories", categories)
        file.write(b"}\n")


def _categories(model: Predictor) -> list[dict[str, Any]]:
    """The training set's ids, if the tools take them: CVAT reads 0 as no class."""
    ids = model.class_ids or [0]
    if not (all_plain_ints(ids) and min(ids) > 0):
        ids = list(range(1, len(model.class_names) + 1))
    shared: dict[str, Any] = {"supercategory": ""}
    if model.cfg.MODEL.KEYPOINT_ON and model.keypoint_names:
        shared |= {"keypoints": model.keypoint_names, "skeleton": []}
        if sigmas := model.cfg.TEST.KEYPOINT_OKS_SIGMAS:
            shared["sigmas"] = list(sigmas)
    pairs = zip(ids, model.class_names, strict=True)
    return [{"id": id_, "name": name, **shared} for id_, name in pairs]


def _write_list(file: IO[bytes], key: str, records: Iterable[dict[str, Any]]) -> None:
    """One at a time, so that memory doesn't grow with the job."""
    file.write(f',\n"{key}": ['.encode())
    for number, record in enumerate(records):
        file.write(f"{',' if number else ''}\n{json.dumps(record)}".encode())
    file.write(b"\n]")
