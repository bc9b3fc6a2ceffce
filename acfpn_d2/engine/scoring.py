"""COCO's scores, by faster-coco-eval. They equal pycocotools'."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    """What detectron2's evaluator reads from a ``COCOeval``."""

    stats: list[float]
    eval: dict[str, Any]


def score(
    truth: dict[str, Any],
    rows: list[dict[str, Any]],
    task: str,
    max_detections: int = 100,
    keypoint_sigmas: Sequence[float] = (),
    image_ids: Sequence[Any] | None = None,
) -> Scores:
    """AP, AP50, AP75 and AP by size, for a COCO file's content and result rows."""
    # With a box, a mask's size would be the box's area.
    rows = [{k: v for k, v in row.items() if k != "bbox" or task != "segm"} for row in rows]
    labels = COCO({**truth, "annotations": [dict(one) for one in truth["annotations"]]})
    scorer = COCOeval_faster(labels, labels.loadRes(rows), task, print_function=logger.debug)
    if task != "keypoints":
        scorer.params.maxDets = [max_detections]
    elif keypoint_sigmas:
        scorer.params.kpt_oks_sigmas = np.array(keypoint_sigmas)
    if image_ids is not None:
        scorer.params.imgIds = list(image_ids)
    scorer.evaluate()
    scorer.accumulate()

    def mean(precision: np.ndarray) -> float:
        return precision[precision > -1].mean() if (precision > -1).any() else -1

    by_size = np.moveaxis(scorer.eval["precision"][..., -1], 3, 0)  # size, IoU, recall, class
    overall = by_size[0]
    return Scores([*map(mean, (overall, overall[0], overall[5], *by_size[1:]))], scorer.eval)
