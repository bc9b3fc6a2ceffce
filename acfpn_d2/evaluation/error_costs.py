"""The AP50 that each kind of error costs, as TIDE (arXiv 2008.08115) defines them.

A kind's cost is what AP50 would gain if its errors alone were mended.
"""

from typing import NamedTuple

import numpy as np

from .outcome import FOUND, NEAR, Outcome, Pairs
from .resampling import average_precision

KINDS = ("class", "place", "both", "duplicate", "background", "missed")


class Cost(NamedTuple):
    errors: int
    ap50: float


def error_costs(outcome: Outcome) -> dict[str, Cost]:
    errors, aimed = _sort_errors(outcome)
    unfound, kinds = outcome.missed(), outcome.found.kind
    # Of the class and place errors on a label that is not found, the best can become true.
    aimed = aimed.where(unfound[aimed.label])
    mendable = aimed.best(aimed.label, outcome.scores[aimed.detection])
    unfound[mendable.label] = False

    wanted = outcome.per_class(outcome.labels.kind[outcome.counted])
    labelled = wanted > 0

    def ap50(kinds: np.ndarray, true: np.ndarray, gone: np.ndarray, wanted: np.ndarray) -> float:
        values = []
        for kind, ranked in enumerate(outcome.ranked(kinds)):
            ranked = ranked[~gone[ranked]]
            if labelled[kind] and (wanted[kind] or len(ranked)):
                once, hits = np.ones((1, len(ranked)), int), true[None, ranked]
                values += [average_precision(once, hits, np.zeros_like(hits), wanted[[kind]])]
        return float(np.mean(values)) if values else 100.0

    costs, before = {}, ap50(kinds, outcome.true(), outcome.ignored, wanted)
    for name, wrong in errors.items():
        mended = mendable.where(wrong[mendable.detection])
        new_kinds, true, gone = kinds.copy(), outcome.true(), outcome.ignored | wrong
        new_kinds[mended.detection] = outcome.labels.kind[mended.label]
        true[mended.detection], gone[mended.detection] = True, False
        after = ap50(new_kinds, true, gone, wanted)
        costs[name] = Cost(int((wrong & ~outcome.ignored).sum()), max(after - before, 0.0))
    fewer = wanted - outcome.per_class(outcome.labels.kind[unfound])
    after = ap50(kinds, outcome.true(), outcome.ignored, fewer)
    costs["missed"] = Cost(int(unfound.sum()), max(after - before, 0.0))
    return {name: costs[name] for name in KINDS}


def _sort_errors(outcome: Outcome) -> tuple[dict[str, np.ndarray], Pairs]:
    """The detections of each kind, and the label that each class or place error was aimed at."""
    pairs, left = outcome.near, ~outcome.true()
    same = outcome.same_class(pairs)
    own, other = (some.best(some.detection, some.iou) for some in map(pairs.where, (same, ~same)))
    own_iou, other_iou = np.zeros((2, len(left)))
    own_iou[own.detection], other_iou[other.detection] = own.iou, other.iou

    tests = {  # the first that holds
        "place": (own_iou >= NEAR) & (own_iou <= FOUND),
        "class": other_iou >= FOUND,
        "duplicate": own_iou >= FOUND,
        "background": np.maximum(own_iou, other_iou) <= NEAR,
        "both": left,
    }
    errors = {}
    for name, holds in tests.items():
        errors[name], left = left & holds, left & ~holds
    aimed = own.where(errors["place"][own.detection]), other.where(errors["class"][other.detection])
    return errors, Pairs(*map(np.concatenate, zip(*aimed, strict=True)))
