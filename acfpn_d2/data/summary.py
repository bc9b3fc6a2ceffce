"""What a dataset holds, in words."""

from bisect import bisect
from collections import Counter

from tabulate import tabulate

from .dataset import Dataset
from .findings import Findings

_SIZE_LIMITS = (32**2, 96**2)  # COCO's small, medium and large


def headline(dataset: Dataset) -> str:
    counts = (
        (len(dataset.photos), "image", "images"),
        (dataset.object_count, "object", "objects"),
        (len(dataset.classes.names), "class", "classes"),
    )
    sizes = ", ".join(f"{count:,} {one if count == 1 else many}" for count, one, many in counts)
    return f"{dataset.json_file.name}: {sizes}; images in {dataset.image_root}"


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


def crowded_images(dataset: Dataset, limit: int) -> Findings:
    """Images with more objects than the ``limit`` of detections."""
    counts = [sum(not one.crowd for one in photo.annotations) for photo in dataset.photos]
    findings = Findings()
    if over := sum(count > limit for count in counts):
        findings.add(
            f"TEST.DETECTIONS_PER_IMAGE is {limit}, but in {over:,} of its images there are more "
            f"objects (up to {max(counts)})",
            f"The rest count as missed. Set TEST.DETECTIONS_PER_IMAGE {2 * max(counts)}.",
        )
    return findings
