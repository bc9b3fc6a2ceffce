"""Where CVAT's COCO export means something else than COCO does."""

import math
from typing import Any

from ..fields import as_number


def as_cvat_means_it(annotation: dict[str, Any]) -> dict[str, Any]:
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
    # The bbox is the rectangle before it is turned about its centre.
    x, y, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    across, down = width * cos + height * sin, width * sin + height * cos
    upright = [x + (width - across) / 2, y + (height - down) / 2, across, down]
    # With a mask, which is turned already, the checks take the box around that.
    return {**annotation, "bbox": None if annotation.get("segmentation") else upright}
