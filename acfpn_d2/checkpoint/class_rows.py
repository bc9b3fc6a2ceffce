"""Carrying a trained model's last layers over to other classes, by name."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..data.classes import Classes

_SOFTMAX = re.compile(r"box_predictor\.(\d+\.)?cls_score\.")  # the classes, then the background
# The layers with rows for each class, and how many. RetinaNet's come once for each anchor.
_ROWS_PER_CLASS = {
    re.compile(r"box_predictor\.(\d+\.)?bbox_pred\."): 4,
    re.compile(r"mask_head\.(point_head\.)?predictor\."): 1,
    re.compile(r"^head\.cls_score\."): 1,
}
_NEW_CLASS_SHARE = 0.01  # of the background's probability


def rows_by_name(
    given: Mapping[str, Tensor], trained: Classes, own: Mapping[str, Tensor], classes: Classes
) -> dict[str, Tensor | None]:
    """The file's last layers as the model needs them; None for one that has nothing to give.

    Args:
        given, trained: the file's tensors and classes.
        own, classes: the model's.
    """
    sources = classes.indices_in(trained)
    kept = {index: source for index, source in enumerate(sources) if source is not None}
    layers: dict[str, Tensor | None] = {}
    for key in given.keys() & own.keys():
        old, fresh = given[key], own[key].cpu()
        rows = next((n for pattern, n in _ROWS_PER_CLASS.items() if pattern.search(key)), None)
        if old.shape[1:] != fresh.shape[1:]:
            continue
        if _SOFTMAX.search(key):
            layers[key] = _scores(old, sources) if kept else None
        # A class-agnostic layer has the same rows for any number of classes.
        elif rows and len(old) * len(classes) == len(fresh) * len(trained):
            if len(old) % (rows * len(trained)) or len(old) < rows * len(trained):
                continue
            by_class = fresh.clone().view(-1, len(classes), rows, *fresh.shape[1:])
            old = old.to(fresh.dtype).reshape(-1, len(trained), rows, *old.shape[1:])
            by_class[:, list(kept)] = old[:, list(kept.values())]
            layers[key] = by_class.view_as(fresh) if kept else None
    return layers


def _scores(old: Tensor, sources: list[int | None]) -> Tensor:
    """A new class starts as a faint copy of the background. Random rows would take the softmax's
    share from the others wherever their scores are low.
    """
    background = len(old) - 1
    rows = old[[*(background if source is None else source for source in sources), background]]
    if rows.ndim == 1:
        is_new = torch.tensor([*(source is None for source in sources), False])
        rows[is_new] += math.log(_NEW_CLASS_SHARE / max(sources.count(None), 1))
    return rows
