"""One scoring of one model on one dataset, as arrays. Every figure of the report comes from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pycocotools.mask as mask_util

from .scoring import Matches, Scores, image_order

FOUND, NEAR = 0.5, 0.1  # the IoU at which a detection is on a label, and has to do with it
_DETECTIONS_AT_ONCE = 512


class Objects(NamedTuple):
    """Labels or detections: (N,) indices of images and classes, and (N, 4) boxes as in COCO."""

    image: np.ndarray
    kind: np.ndarray
    box: np.ndarray

    @classmethod
    def of(
        cls, rows: Sequence[Mapping[str, Any]], images: dict[Any, int], classes: dict[Any, int]
    ) -> "Objects":
        return cls(
            np.array([images.get(row["image_id"], -1) for row in rows], int),
            np.array([classes.get(row["category_id"], -1) for row in rows], int),
            np.array([row["bbox"] for row in rows], float).reshape(-1, 4),
        )


class Pairs(NamedTuple):
    """Detections and labels that overlap, by their indices."""

    detection: np.ndarray
    label: np.ndarray
    iou: np.ndarray

    def where(self, which: np.ndarray) -> "Pairs":
        return Pairs(*(column[which] for column in self))

    def best(self, by: np.ndarray, merit: np.ndarray) -> "Pairs":
        """For each value of ``by``, the pair of the highest ``merit``."""
        order = np.argsort(-merit, kind="stable")
        return self.where(order[np.unique(by[order], return_index=True)[1]])


@dataclass(frozen=True)
class Outcome:
    """
    Attributes:
        images: the dataset's records, in the order of ``Objects.image``.
        found: the detections, with their ``scores``.
        lowest: the score under which the model reported none.
        matches: by task: ``bbox``, and ``segm`` or ``keypoints``.
        curves: by task, the precision by IoU, recall and class. -1: the class has no labels.
        results: by task, as in ``scores.json``.
    """

    dataset: str
    class_names: Sequence[str]
    images: Sequence[Mapping[str, Any]]
    labels: Objects
    found: Objects
    scores: np.ndarray
    lowest: float
    matches: Mapping[str, Matches]
    curves: Mapping[str, np.ndarray]
    results: Mapping[str, Mapping[str, float]]

    @classmethod
    def of(
        cls,
        dataset: str,
        truth: dict[str, Any],
        rows: list[dict[str, Any]],
        lowest: float,
        scored: Mapping[str, Scores],
        results: Mapping[str, Mapping[str, float]],
    ) -> "Outcome":
        """From what the scorer was given, and what it gave for each task."""
        images, records = image_order(truth), {one["id"]: one for one in truth["images"]}
        classes = {one["id"]: index for index, one in enumerate(truth["categories"])}
        return cls(
            dataset,
            [one["name"] for one in truth["categories"]],
            [records[id_] for id_ in images],
            Objects.of(truth["annotations"], images, classes),
            Objects.of(rows, images, classes),
            np.array([row["score"] for row in rows], float),
            lowest,
            {task: one.matches for task, one in scored.items()},
            {task: one.eval["precision"][..., 0, -1].copy() for task, one in scored.items()},
            results,
        )

    def class_ap(self, task: str, kind: int) -> float:
        curve = self.curves[task][:, :, kind]
        return 100 * curve.mean() if curve.min() >= 0 else float("nan")

    # The errors are those of the boxes, at an IoU of 0.5.

    @property
    def matched(self) -> np.ndarray:
        """The label that each detection has found, or -1."""
        return self.matches["bbox"].label[0]

    @property
    def ignored(self) -> np.ndarray:
        return self.matches["bbox"].ignored[0]

    @property
    def counted(self) -> np.ndarray:
        return self.matches["bbox"].counted

    def true(self, threshold: float = -1) -> np.ndarray:
        return (self.scores > threshold) & (self.matched >= 0)

    def false(self, threshold: float = -1) -> np.ndarray:
        return (self.scores > threshold) & (self.matched < 0) & ~self.ignored

    def missed(self, threshold: float = -1) -> np.ndarray:
        missed = self.counted.copy()
        missed[self.matched[self.true(threshold)]] = False
        return missed

    def per_class(self, kinds: np.ndarray) -> np.ndarray:
        return np.bincount(kinds, minlength=len(self.class_names))

    def ranked(self, kinds: np.ndarray) -> list[np.ndarray]:
        """Each class's detections in the scorer's order, if they had these classes."""
        order = np.lexsort((self.found.image, -self.scores, kinds))
        return np.split(order, self.per_class(kinds).cumsum()[:-1])

    def by_image(self, objects: Objects, which: np.ndarray) -> list[np.ndarray]:
        """The indices of those in each image."""
        indices = np.flatnonzero(which)
        images = objects.image[indices]
        ends = np.bincount(images, minlength=len(self.images)).cumsum()
        return np.split(indices[np.argsort(images, kind="stable")], ends[:-1])

    @cached_property
    def near(self) -> Pairs:
        """Every detection and counted label, of any classes, that overlap by ``NEAR`` or more."""
        parts = [Pairs(np.empty(0, int), np.empty(0, int), np.empty(0))]
        all_found = self.by_image(self.found, np.ones(len(self.scores), bool))
        for found, labels in zip(all_found, self.by_image(self.labels, self.counted), strict=True):
            for start in range(0, len(found) if len(labels) else 0, _DETECTIONS_AT_ONCE):
                some = found[start : start + _DETECTIONS_AT_ONCE]
                ious = mask_util.iou(
                    self.found.box[some], self.labels.box[labels], [0] * len(labels)
                )
                rows, columns = np.nonzero(ious >= NEAR)
                parts.append(Pairs(some[rows], labels[columns], ious[rows, columns]))
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))

    def same_class(self, pairs: Pairs) -> np.ndarray:
        return self.found.kind[pairs.detection] == self.labels.kind[pairs.label]
