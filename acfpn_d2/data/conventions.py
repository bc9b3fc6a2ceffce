"""Tells when a file's boxes are not COCO's [x, y, width, height] in pixels.

One box can't show it, so the evidence is the whole file's. Boxes are arrays (N, 4).
"""

import numpy as np

_SLACK = 2.0  # pixels by which rounding may push a box out of its image
_MIN_EVIDENCE = 3


def misread_convention(
    boxes: np.ndarray, sizes: np.ndarray, mask_boxes: np.ndarray, areas: np.ndarray
) -> str | None:
    """How the boxes seem to be written, if not in COCO's way.

    Args:
        sizes: (N, 2), the width and height of each box's image.
        mask_boxes: the box around each object's mask; NaN where there is none.
        areas: (N,), the file's ``area`` fields; NaN where there is none.
    """
    if 0 < boxes.max() <= 1.01 < sizes.min():
        return "fractions of the image's size"
    first, second = boxes[:, :2], boxes[:, 2:]
    corners = np.hstack([first, second - first])
    centres = np.hstack([first - second / 2, second])
    swapped = boxes[:, [1, 0, 3, 2]]
    readings = {
        "[x1, y1, x2, y2]": corners,
        "[centre x, centre y, width, height]": centres,
        "[y, x, height, width]": swapped,
        "[y1, x1, y2, x2]": corners[:, [1, 0, 3, 2]],
    }

    masked = ~np.isnan(mask_boxes[:, 0])
    if masked.any():
        agreement = np.median(box_iou(boxes[masked], mask_boxes[masked]))
        for name, reading in readings.items():
            rival = np.median(box_iou(reading[masked], mask_boxes[masked]))
            if rival > max(agreement + 0.05, 0.7):
                return name
        if agreement > 0.5:
            return None

    if len(boxes) >= 3 * _MIN_EVIDENCE and 50 < (first + second).max() <= 101 < sizes.min() / 2:
        return "percentages of the image's size"

    outside = np.count_nonzero(~_inside(boxes, sizes))
    many_outside = outside >= max(_MIN_EVIDENCE, len(boxes) / 20)
    for name, reading in readings.items():
        if _inside(reading, sizes).mean() < 0.98:
            continue
        if many_outside:
            return name
        # Real widths hardly ever all exceed x, so corners need less evidence than the others.
        if reading is corners and len(boxes) >= _MIN_EVIDENCE:
            corner_areas = np.isclose(corners[:, 2:].prod(1), areas, rtol=0.02)
            sized_areas = np.isclose(second.prod(1), areas, rtol=0.02)
            if outside > len(boxes) / 50 or (corner_areas & ~sized_areas).mean() > 0.5:
                return name
    return None


def box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each box in ``a`` with its partner in ``b``."""
    low = np.maximum(a[:, :2], b[:, :2])
    high = np.minimum(a[:, :2] + a[:, 2:], b[:, :2] + b[:, 2:])
    shared = (high - low).clip(0).prod(1)
    return shared / (a[:, 2:].clip(0).prod(1) + b[:, 2:].prod(1) - shared)


def _inside(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    corner, extent = boxes[:, :2], boxes[:, 2:]
    return ((corner >= -_SLACK) & (extent >= 0) & (corner + extent <= sizes + _SLACK)).all(1)
