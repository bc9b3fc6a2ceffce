"""What a model gets right and wrong at a threshold, and which threshold is best."""

from typing import NamedTuple

import numpy as np

from .outcome import FOUND, Outcome

FEWEST_OBJECTS, FEWEST_FOUND = 20, 10  # under these, the best threshold is a matter of luck


class Counts(NamedTuple):
    true: int
    false: int
    missed: int

    @property
    def precision(self) -> float:
        return _percent(self.true, self.true + self.false)

    @property
    def recall(self) -> float:
        return _percent(self.true, self.true + self.missed)

    @property
    def f1(self) -> float:
        return _percent(2 * self.true, 2 * self.true + self.false + self.missed)


def _percent(part: int, whole: int) -> float:
    return 100 * part / whole if whole else float("nan")


def counts_at(outcome: Outcome, threshold: float) -> Counts:
    kinds = (outcome.true, outcome.false, outcome.missed)
    return Counts(*(int(which(threshold).sum()) for which in kinds))


def class_counts_at(outcome: Outcome, threshold: float) -> list[Counts]:
    columns = [
        outcome.per_class(outcome.found.kind[outcome.true(threshold)]),
        outcome.per_class(outcome.found.kind[outcome.false(threshold)]),
        outcome.per_class(outcome.labels.kind[outcome.missed(threshold)]),
    ]
    return [Counts(*row) for row in np.transpose(columns).tolist()]


def sweep(outcome: Outcome) -> dict[float, Counts]:
    """In hundredths, from the lowest score that the model reported."""
    thresholds = [step / 100 for step in range(1, 100) if step / 100 >= outcome.lowest]
    return {threshold: counts_at(outcome, threshold) for threshold in thresholds}


def best_threshold(outcome: Outcome) -> float | None:
    """That of the best F1 over all objects; of equal ones, the middle. None: too few tell it."""
    counts = sweep(outcome)
    if not counts or outcome.counted.sum() < FEWEST_OBJECTS:
        return None
    top = max(one.f1 for one in counts.values())
    tied = [threshold for threshold, one in counts.items() if one.f1 == top]
    best = tied[len(tied) // 2]
    return best if counts[best].true >= FEWEST_FOUND else None


def confusion(outcome: Outcome, threshold: float) -> np.ndarray:
    """Labels' classes by detections', with the background last in both.

    The diagonal has the scorer's matches. Then each false detection, best score first, takes the
    missed label that it is most on, if there is one.
    """
    false, missed, pairs = outcome.false(threshold), outcome.missed(threshold), outcome.near
    true = outcome.per_class(outcome.found.kind[outcome.true(threshold)])
    matrix = np.diag([*true, 0])
    pairs = pairs.where((pairs.iou >= FOUND) & false[pairs.detection] & missed[pairs.label])
    pairs = pairs.where(np.lexsort((-pairs.iou, -outcome.scores[pairs.detection])))
    for detection, label in zip(pairs.detection, pairs.label, strict=True):
        if false[detection] and missed[label]:
            matrix[outcome.labels.kind[label], outcome.found.kind[detection]] += 1
            false[detection] = missed[label] = False
    matrix[-1, :-1] = outcome.per_class(outcome.found.kind[false])
    matrix[:-1, -1] = outcome.per_class(outcome.labels.kind[missed])
    return matrix
