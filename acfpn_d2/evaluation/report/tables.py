"""The rows of the report's tables."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...inference.predictor import USUAL_THRESHOLD
from ..analysis import Analysis
from ..outcome import Objects
from ..thresholds import Counts, confusion, counts_at
from .naming import Names

_MOST_IN_A_MATRIX, _CONFUSIONS_LISTED = 100, 8
_SIDES = ("x", "y", "width", "height")


class Confusion(NamedTuple):
    """
    Attributes:
        names: the classes of the rows and the columns, but for the last: the background.
        shades: each count's share of its row.
        commonest: a label's class, the detection's, and how often.
        left_out: the number of classes that there was no room for.
    """

    names: list[str]
    counts: list[list[int]]
    shades: list[list[float]]
    commonest: list[tuple[str, str, int]]
    left_out: int


def confusion_table(model: Analysis) -> Confusion:
    matrix, names = confusion(model.outcome, model.threshold), model.outcome.class_names
    errors = matrix - np.diag(matrix.diagonal())
    used = np.flatnonzero((matrix.sum(0) + matrix.sum(1))[:-1])
    worst_first = used[np.argsort(-(errors.sum(0) + errors.sum(1))[used], kind="stable")]
    shown = [*np.sort(worst_first[:_MOST_IN_A_MATRIX]), len(names)]
    between = errors[:-1, :-1]
    pairs = sorted(np.argwhere(between).tolist(), key=lambda pair: -between[tuple(pair)])
    return Confusion(
        [names[kind] for kind in shown[:-1]],
        matrix[np.ix_(shown, shown)].tolist(),
        (matrix / np.maximum(matrix.sum(1, keepdims=True), 1))[np.ix_(shown, shown)].tolist(),
        [(names[a], names[b], between[a, b]) for a, b in pairs[:_CONFUSIONS_LISTED]],
        len(used) + 1 - len(shown),
    )


def class_rows(model: Analysis, rival: Analysis | None) -> list[dict[str, Any]]:
    """The worst first, then those with detections alone. A class that has neither is left out."""
    outcome, rows = model.outcome, []
    for kind, (name, counts) in enumerate(
        zip(outcome.class_names, model.class_counts, strict=True)
    ):
        if not any(counts):
            continue
        curve = outcome.curves["bbox"][0, :, kind] if counts.true + counts.missed else None
        rows.append(
            {
                "name": name,
                "counts": counts,
                "ap": {task: outcome.class_ap(task, kind) for task in model.ap},
                "rival_ap": rival and rival.outcome.class_ap("bbox", kind),
                "curve": curve,
            }
        )
    return sorted(rows, key=lambda row: np.nan_to_num(row["ap"]["bbox"], nan=np.inf))


def threshold_rows(model: Analysis) -> list[tuple[float, str, Counts]]:
    offered = {
        "given": model.chosen,
        "best here": model.best,
        "the checkpoint's": model.stored,
        "customary": USUAL_THRESHOLD,
    }
    roles: dict[float, list[str]] = {model.threshold: []}
    for role, threshold in offered.items():
        if threshold is not None and threshold >= model.outcome.lowest:
            roles.setdefault(threshold, []).append(role)
    return [(one, ", ".join(roles[one]), counts_at(model.outcome, one)) for one in sorted(roles)]


def suspect_rows(model: Analysis, names: Names) -> Iterator[list[Any]]:
    """``suspects.csv``, with its header."""
    outcome = model.outcome

    def cells(objects: Objects, index: int) -> list[Any]:
        if index < 0:
            return [None] * 5
        return [outcome.class_names[objects.kind[index]], *objects.box[index].round(1).tolist()]

    described = [[who, *(f"{who}_{side}" for side in _SIDES)] for who in ("label", "detection")]
    yield ["rank", "file_name", "problem", "strength", *described[0], *described[1], "score"]
    for rank, one in enumerate(model.suspects, 1):
        both = [*cells(outcome.labels, one.label), *cells(outcome.found, one.detection)]
        score = round(outcome.scores[one.detection], 3) if one.detection >= 0 else None
        yield [rank, names.files[one.image], one.problem, round(one.strength, 3), *both, score]
