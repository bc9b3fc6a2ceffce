"""COCO's scores, by faster-coco-eval. They equal pycocotools'."""

import logging
from collections import Counter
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
    # The library takes only small whole numbers as ids. Their order breaks ties, so it is kept.
    image, category = (
        {id_: number for number, id_ in enumerate(sorted({one["id"] for one in truth[kind]}), 1)}
        for kind in ("images", "categories")
    )

    def renumbered(objects: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {**one, "image_id": image[one["image_id"]], "category_id": category[one["category_id"]]}
            for one in objects
            if one["category_id"] in category
        ]

    labels = COCO(
        {
            "images": [{**one, "id": image[one["id"]]} for one in truth["images"]],
            "categories": [{**one, "id": category[one["id"]]} for one in truth["categories"]],
            "annotations": renumbered([a for a in truth["annotations"] if a["image_id"] in image]),
        }
    )
    rows = renumbered(rows)
    if task == "segm":
        for row in rows:
            del row["bbox"]  # or a mask's size would be its box's area
    scorer = COCOeval_faster(labels, labels.loadRes(rows), task, print_function=logger.debug)
    if task != "keypoints" or _most_with_keypoints(truth) > scorer.params.maxDets[-1]:
        scorer.params.maxDets = [max_detections]
    if task == "keypoints" and keypoint_sigmas:
        scorer.params.kpt_oks_sigmas = np.array(keypoint_sigmas)
    if image_ids is not None:
        scorer.params.imgIds = [image[id_] for id_ in image_ids]
    scorer.evaluate()
    scorer.accumulate()

    def mean(precision: np.ndarray) -> float:
        return precision[precision > -1].mean() if (precision > -1).any() else -1

    by_size = np.moveaxis(scorer.eval["precision"][..., -1], 3, 0)  # size, IoU, recall, class
    overall = by_size[0]
    return Scores([*map(mean, (overall, overall[0], overall[5], *by_size[1:]))], scorer.eval)


def _most_with_keypoints(truth: dict[str, Any]) -> int:
    labelled = (one for one in truth["annotations"] if one.get("num_keypoints"))
    return max(Counter(one["image_id"] for one in labelled).values(), default=0)
