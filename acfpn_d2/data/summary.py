"""What a dataset holds, and whether it can be trained on, in words."""

import math
from bisect import bisect
from collections import Counter

from tabulate import tabulate

from ..errors import InputError
from .classes import Classes
from .dataset import Dataset
from .findings import Findings
from .tiling import most_in_a_tile
from .window import scale_within

_SIZE_LIMITS = (32**2, 96**2)  # COCO's small, medium and large
_LEAST_SIDE = 3  # pixels; the finest level has a cell for every 4


def headline(dataset: Dataset) -> str:
    counts = (
        (len(dataset.photos), "image", "images"),
        (dataset.object_count, "object", "objects"),
        (len(dataset.classes.names), "class", "classes"),
    )
    sizes = ", ".join(f"{count:,} {one if count == 1 else many}" for count, one, many in counts)
    sizes += f", {len(dataset.keypoint_names)} keypoints" if dataset.keypoints else ""
    return f"{dataset.source.name}: {sizes}; images in {dataset.image_root}"


def class_table(dataset: Dataset) -> str:
    """For each class: its images, its objects by COCO's sizes, and its crowd regions."""
    rows = [[0] * 6 for _ in dataset.classes.names]
    for photo in dataset.photos:
        for index in {one.class_index for one in photo.annotations}:
            rows[index][0] += 1
        for one in photo.annotations:
            row = rows[one.class_index]
            row[1] += not one.crowd
            row[5 if one.crowd else 2 + bisect(_SIZE_LIMITS, photo.area_of(one))] += 1
    return tabulate(
        [[name, *row] for name, row in zip(dataset.classes.names, rows, strict=True)],
        ["class", "images", "objects", "small", "medium", "large", "crowds"],
        disable_numparse=[0],
    )


def require_objects(dataset: Dataset, masks: bool) -> None:
    if not any(one.trainable(masks) for one in dataset.annotations()):
        cause = "all its annotations have iscrowd 1" if dataset.object_count else "it has no labels"
        raise InputError(f"{dataset.source} has nothing to train on: {cause}.")


def invisible_objects(dataset: Dataset, short: int, long: int, tile: int) -> str | None:
    """What to say of a training size that shrinks most of the objects to nothing."""
    lost = 0
    for photo in dataset.photos:
        shown = (tile, tile) if tile else (photo.width, photo.height)
        if (scale := scale_within(shown, short, long)) < 1:
            areas = (one.box[2] * one.box[3] for one in photo.annotations)
            lost += sum(scale * math.sqrt(area) < _LEAST_SIDE for area in areas)
    if lost <= dataset.object_count / 2:
        return None
    return (
        f"{dataset.source}: at a short side of {short} pixels, {lost:,} of its "
        f"{dataset.object_count:,} objects shrink to under {_LEAST_SIDE} pixels, and can't be "
        f"learned. Raise INPUT.MIN_SIZE_TRAIN and INPUT.MIN_SIZE_TEST, or give --tile {short}."
    )


def untrainable_classes(dataset: Dataset, masks: bool) -> Findings:
    trainable = {one.class_index for one in dataset.annotations() if one.trainable(masks)}
    crowds = Counter(one.class_index for one in dataset.annotations() if one.crowd)
    findings = Findings()
    for index, name in enumerate(dataset.classes.names):
        if index in trainable:
            continue
        if crowds[index]:
            findings.add(
                f"class {name!r} has no trainable object: {crowds[index]} have iscrowd 1",
                "Crowd regions are neither trained on nor scored. If a brush tool set the flag, "
                "set iscrowd to 0.",
            )
        else:
            findings.add(f"class {name!r} has no object", "A model can't learn such a class.")
    return findings


def look_alike_classes(classes: Classes) -> Findings:
    findings = Findings()
    for one, other in classes.look_alikes():
        advice = "Classes are matched by their exact names. If these are one, spell them alike."
        findings.add(f"{one!r} and {other!r} are two classes", advice)
    return findings


def crowded_images(dataset: Dataset, limit: int, tile: int = 0) -> Findings:
    """Images with more objects than the ``limit`` of detections."""
    boxes = ([one.box for one in photo.annotations if not one.crowd] for photo in dataset.photos)
    counts = [most_in_a_tile(own, tile) for own in boxes]
    findings = Findings()
    if over := sum(count > limit for count in counts):
        findings.add(
            f"TEST.DETECTIONS_PER_IMAGE is {limit}, but in {over:,} of its images there are more "
            f"objects{' in a tile' if tile else ''} (up to {max(counts)})",
            "The rest count as missed. Leave the key out, and it follows the data.",
        )
    return findings
