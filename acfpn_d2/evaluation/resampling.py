"""How much AP owes to the choice of images: a bootstrap over them, on the scorer's matches.

Shapes: S samples of the images; T thresholds of IoU; D detections; I images.
"""

from typing import NamedTuple

import numpy as np

from .outcome import Outcome

FEWEST_IMAGES = 5  # with labels. Fewer have too few different samples
_RECALLS = np.linspace(0, 1, 101)
_VALUES_AT_ONCE = 2**21


class Estimate(NamedTuple):
    """A figure, and (S,) its values on resampled images. None: there are too few images."""

    value: float
    samples: np.ndarray | None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Of 95%. It is laid about the value, as repeated images raise the samples' AP."""
        if self.samples is None:
            return None
        low, high = np.nanpercentile(self.samples - np.nanmean(self.samples), [2.5, 97.5])
        return float(self.value + low), float(self.value + high)

    def minus(self, other: "Estimate") -> "Estimate":
        """Both are of one dataset, and so of the same samples."""
        if self.samples is None or other.samples is None:
            return Estimate(self.value - other.value, None)
        return Estimate(self.value - other.value, self.samples - other.samples)


def estimate(outcome: Outcome, task: str) -> Estimate:
    value, count = outcome.results[task]["AP"], len(outcome.images)
    if len(np.unique(outcome.labels.image[outcome.matches[task].counted])) < FEWEST_IMAGES:
        return Estimate(value, None)
    samples = 500 if count <= 1000 else 200  # a large set's interval is narrow anyway
    copies = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), samples)
    return Estimate(value, resampled_ap(outcome, task, copies.astype(np.int32)))


def resampled_ap(outcome: Outcome, task: str, copies: np.ndarray) -> np.ndarray:
    """(S,) AP, on sets that have (S, I) copies of each image. NaN: such a set has no labels."""
    matches, labels = outcome.matches[task], outcome.labels
    total, classes = np.zeros(len(copies)), np.zeros(len(copies))
    for kind, ranked in enumerate(outcome.ranked(outcome.found.kind)):
        own = labels.image[matches.counted & (labels.kind == kind)]
        images, objects = np.unique(own, return_counts=True)
        wanted = copies[:, images] @ objects
        true, ignored = matches.label[:, ranked] >= 0, matches.ignored[:, ranked]
        step = max(_VALUES_AT_ONCE // max(len(ranked), 1), 1)
        for some in (slice(start, start + step) for start in range(0, len(copies), step)):
            weights = copies[some].take(outcome.found.image[ranked], axis=1)
            total[some] += average_precision(weights, true, ignored, wanted[some])
        classes += wanted > 0
    return total / np.where(classes, classes, np.nan)


def average_precision(
    copies: np.ndarray, true: np.ndarray, ignored: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """(S,) COCO's AP of one class, in percent, as the mean over the thresholds.

    Args:
        copies: (S, D), how often each detection counts. The best score is first.
        true, ignored: (T, D).
        wanted: (S,), the number of labels.
    """
    seen, total = copies.cumsum(1, dtype=np.int32), np.zeros(len(copies))
    for hits, passed in zip(map(np.flatnonzero, true), map(np.flatnonzero, ignored), strict=True):
        # The curve's corners are at the true detections, which are few among all.
        found = copies.take(hits, axis=1).cumsum(1)
        unscored = np.pad(copies.take(passed, axis=1).cumsum(1), [(0, 0), (1, 0)])
        scored = seen.take(hits, axis=1) - unscored.take(np.searchsorted(passed, hits), axis=1)
        precision = found / np.maximum(scored, 1)
        best_later = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(_RECALLS, found / np.maximum(wanted, 1)[:, None], side="right")
        total += (np.diff(reached, axis=1, prepend=0) * best_later).sum(1)
    return 100 * total / len(_RECALLS) / len(true)
