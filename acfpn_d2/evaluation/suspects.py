"""Labels that are likely wrong: where a model that is sure disagrees with them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .outcome import FOUND, Outcome, Pairs

_SURE = 0.3  # the lowest score that may cast doubt on a label
_WEAKEST = 0.1  # the lowest strength that is listed, before it is lessened for being common
_SAME_OBJECT = 0.2  # the IoU from which a box of the same class may be of the same object
_CLEARLY_LOOSE = 0.12  # the IoU under a class's usual ones that gives 63% of the full strength
_HALVED_AFTER = 30  # suspects of one problem and class
_FEWEST_FOR_A_CLASS = 20  # matches, for it to have usual IoUs of its own


class Suspect(NamedTuple):
    """
    Attributes:
        strength: from 0 to 1, for ranking. It is no probability.
        label, detection: their indices, or -1 where there is none.
    """

    problem: str
    strength: float
    image: int
    label: int
    detection: int


def find_suspects(outcome: Outcome) -> list[Suspect]:
    """The likeliest first. Each label and each detection is in one at most."""
    pairs, suspects = outcome.near, list[Suspect]()
    sure = pairs.where(outcome.scores[pairs.detection] > _SURE)
    # A detection is about one label: that which it has found, or else the one that it is most on.
    about = sure.best(sure.detection, sure.iou + (outcome.matched[sure.detection] == sure.label))
    wrong, loose = _wrong_classes(outcome, about), _loose_boxes(outcome, about)
    taken: set[int] = set()
    for problem, (some, strengths) in {"wrong class": wrong, "loose box": loose}.items():
        suspects += _listed(outcome, problem, strengths, some.label, some.detection)
        taken.update(some.detection.tolist())
    suspects += _missing_objects(outcome, sure, taken)
    suspects += _labels_on_nothing(outcome)
    strongest: dict[tuple[int, int], Suspect] = {}
    for one in sorted(suspects, key=lambda one: (-one.strength, one.image)):
        strongest.setdefault((one.label, one.detection if one.label < 0 else -1), one)
    return sorted(_varied(outcome, strongest.values()), key=lambda one: -one.strength)


def _varied(outcome: Outcome, suspects: Iterable[Suspect]) -> Iterator[Suspect]:
    """Each counts for less than the last of its problem and class.

    A common one is a habit of the labelling or of the model, and would bury the rare slips.
    """
    before: Counter[tuple[str, int]] = Counter()
    for one in suspects:
        kind = (
            outcome.labels.kind[one.label] if one.label >= 0 else outcome.found.kind[one.detection]
        )
        yield one._replace(strength=one.strength / (1 + before[one.problem, kind] / _HALVED_AFTER))
        before[one.problem, kind] += 1


def _listed(
    outcome: Outcome, problem: str, strengths: np.ndarray, labels: np.ndarray, found: np.ndarray
) -> Iterator[Suspect]:
    for index in np.flatnonzero(strengths >= _WEAKEST):
        label, detection = int(labels[index]), int(found[index])
        image = outcome.labels.image[label] if label >= 0 else outcome.found.image[detection]
        yield Suspect(problem, float(strengths[index]), int(image), label, detection)


def _wrong_classes(outcome: Outcome, about: Pairs) -> tuple[Pairs, np.ndarray]:
    """By how much another class outscores the label's own, on the label's box."""
    own_score, true = np.zeros(len(outcome.counted)), outcome.true()
    own_score[outcome.matched[true]] = outcome.scores[true]
    rivals = about.where((about.iou >= FOUND) & ~outcome.same_class(about))
    rivals = rivals.where(outcome.false()[rivals.detection])
    rivals = rivals.best(rivals.label, outcome.scores[rivals.detection])
    return rivals, outcome.scores[rivals.detection] - own_score[rivals.label]


def _loose_boxes(outcome: Outcome, about: Pairs) -> tuple[Pairs, np.ndarray]:
    """By how far the surest detection's IoU is under those that the model reaches in that class."""
    own = about.where((about.iou >= _SAME_OBJECT) & outcome.same_class(about))
    own = own.where(~outcome.ignored[own.detection])
    own = own.best(own.label, outcome.scores[own.detection] * own.iou)
    kinds, usual = outcome.labels.kind[own.label], np.zeros(len(own.iou))
    for kind in np.unique(kinds):
        ious = own.iou[kinds == kind]
        ious = ious if len(ious) >= _FEWEST_FOR_A_CLASS else own.iou
        middle = np.median(ious)
        usual[kinds == kind] = middle - 3 * np.median(abs(ious - middle))  # two deviations
    oddness = 1 - np.exp(-np.maximum(usual - own.iou, 0) / _CLEARLY_LOOSE)
    return own, outcome.scores[own.detection] * oddness


def _missing_objects(outcome: Outcome, sure: Pairs, taken: set[int]) -> Iterator[Suspect]:
    """By a false detection's score, and less where it overlaps a label.

    In or around a label of its own class, it is likely a part of that object, or more than it.
    """
    areas = [outcome.found.box[sure.detection, 2:], outcome.labels.box[sure.label, 2:]]
    areas = [sides.prod(1) for sides in areas]
    nested = sure.iou / (1 + sure.iou) * sum(areas) / np.minimum(*areas) * outcome.same_class(sure)
    overlap = np.zeros(len(outcome.scores))
    np.maximum.at(overlap, sure.detection, np.maximum(sure.iou, nested**2))
    unexplained = outcome.false(_SURE)
    unexplained[[*taken, *sure.detection[sure.iou >= FOUND]]] = False
    found = np.flatnonzero(unexplained)
    strengths = outcome.scores[found] * (1 - overlap[found])
    return _listed(outcome, "missing object", strengths, np.full(len(found), -1), found)


def _labels_on_nothing(outcome: Outcome) -> Iterator[Suspect]:
    """A label that no detection touches. That says little, unless the class is rarely missed."""
    kinds, untouched = outcome.labels.kind, outcome.counted.copy()
    untouched[outcome.near.label] = False
    wanted = outcome.per_class(kinds[outcome.counted])
    recall = (wanted - outcome.per_class(kinds[outcome.missed(_SURE)])) / np.maximum(wanted, 1)
    labels = np.flatnonzero(untouched)
    strengths = recall[kinds[labels]] ** 8 / 2
    return _listed(outcome, "no object", strengths, labels, np.full(len(labels), -1))
