"""COCO's scores, by faster-coco-eval, and the matches behind them. They equal pycocotools'.

Shapes: T thresholds of IoU, from 0.5 to 0.95; D detections; L labels.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from ..limits import without_cycle_collection

logger = logging.getLogger(__name__)


class Matches(NamedTuple):
    """What the scorer made of each detection, over objects of all sizes.

    Attributes:
        label: (T, D), the index of the label that a detection has found, or -1.
        ignored: (T, D), neither true nor false, such as a detection in a crowd.
        counted: (L,), the labels that are to be found.
    """

    label: np.ndarray
    ignored: np.ndarray
    counted: np.ndarray


class Scores(NamedTuple):
    """detectron2's evaluator reads ``stats`` and ``eval``, as it would of a ``COCOeval``."""

    stats: list[float]
    eval: dict[str, Any]
    matches: Matches


def image_order(truth: dict[str, Any]) -> dict[Any, int]:
    """Each image's place by its id. Of two equal scores, the earlier image's ranks first."""
    return {id_: place for place, id_ in enumerate(sorted({one["id"] for one in truth["images"]}))}


@without_cycle_collection()
def score(
    truth: dict[str, Any],
    rows: list[dict[str, Any]],
    task: str,
    max_detections: int = 100,
    keypoint_sigmas: Sequence[float] = (),
    image_ids: Sequence[Any] | None = None,
) -> Scores:
    """AP, AP50, AP75 and AP by size, for a COCO file's content and result rows of its classes."""
    # The library takes only small whole numbers as ids.
    image = image_order(truth)
    category = {one["id"]: index for index, one in enumerate(truth["categories"])}

    def renumbered(one: dict[str, Any]) -> dict[str, Any]:
        ids = {"image_id": image[one["image_id"]], "category_id": category[one["category_id"]]}
        return one | ids

    labels = COCO(
        {
            "images": [{**one, "id": image[one["id"]]} for one in truth["images"]],
            "categories": [{**one, "id": category[one["id"]]} for one in truth["categories"]],
            "annotations": [
                renumbered(one) | {"id": number, "ignore": True}  # until the scorer has seen it
                for number, one in enumerate(truth["annotations"], 1)
                if one["image_id"] in image and one["category_id"] in category
            ],
        }
    )
    rows = list(map(renumbered, rows))
    if task == "segm":
        for row in rows:
            del row["bbox"]  # or a mask's size would be its box's area
    scorer = COCOeval_faster(
        labels, labels.loadRes(rows), task, print_function=logger.debug, separate_eval=True
    )
    scorer.params.catIds = list(category.values())  # for keypoints too, unlabelled ones included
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
    stats = [*map(mean, (overall, overall[0], overall[5], *by_size[1:]))]
    return Scores(stats, scorer.eval, _matches(scorer, rows, len(truth["annotations"])))


def _most_with_keypoints(truth: dict[str, Any]) -> int:
    labelled = (one for one in truth["annotations"] if one.get("num_keypoints"))
    return max(Counter(one["image_id"] for one in labelled).values(), default=0)


def _matches(scorer: Any, rows: list[dict[str, Any]], label_count: int) -> Matches:
    """The library keeps a record for each class, size and image, which only its pickle shows."""
    params = scorer.params
    places = {int(id_): place for place, id_ in enumerate(params.imgIds)}
    per_class = len(params.areaRng) * len(places)
    groups: dict[int, list[int]] = {}
    for index in np.argsort([-row["score"] for row in rows], kind="stable").tolist():
        if (place := places.get(rows[index]["image_id"])) is not None:
            groups.setdefault(rows[index]["category_id"] * per_class + place, []).append(index)

    shape = len(params.iouThrs), len(rows)
    label, ignored = np.full(shape, -1, np.int32), np.ones(shape, bool)
    for record, indices in groups.items():
        numbers, _, scores, _, ignores, *_ = scorer._evalImgs_cpp[record].__getstate__()
        scored = indices[: len(scores)]
        ignored[:, scored] = np.reshape(ignores, (shape[0], -1)) if any(ignores) else False
        if any(numbers):
            label[:, scored] = np.reshape(numbers, (shape[0], -1)) - 1
    label[ignored] = -1

    counted = np.zeros(label_count, bool)
    counted[[number - 1 for number, one in scorer.cocoGt.anns.items() if not one["ignore"]]] = True
    return Matches(label, ignored, counted)
