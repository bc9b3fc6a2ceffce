"""Limits on proposals and detections that grow with the number of objects that an image shows."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DETECTIONS = "TEST.DETECTIONS_PER_IMAGE"
# What each limit must allow for each object. Many anchors fire on one.
ROOM = {
    DETECTIONS: 2,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 4,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 20,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 20,
}
_AFTER_NMS = (DETECTIONS, "MODEL.RPN.POST_NMS_TOPK_TEST")
_SURE = 1.0  # a logit. An untrained head's are near 0
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def growing_limits(
    model: nn.Module, fixed: Collection[str], most: int | None = None
) -> Iterator[None]:
    """In here, an image with more objects than the limits allow for gets higher ones.

    The objects are counted from the dense head's scores, so one pass serves and can be traced.

    Args:
        fixed: the keys of the limits that stay.
        most: what no limit exceeds.
    """
    # One call at a time, as the limits are the model's own attributes.
    with _LOCKS.setdefault(model, threading.RLock()), _growing(model, fixed, most):
        yield


@contextmanager
def _growing(model: nn.Module, fixed: Collection[str], most: int | None) -> Iterator[None]:
    head, limits = _limits(model)
    growing = [
        (key, holder, name, holder[name]) for key, holder, name in limits if key not in fixed
    ]
    if not growing:
        yield
        return
    # Up to this many peaks, the limits after NMS suffice, and nothing changes.
    fitting = (2 * least // ROOM[key] for key, _, _, least in growing if key in _AFTER_NMS)
    usual = min(fitting, default=0)

    def grow(_: nn.Module, __: Any, output: tuple[list[Tensor], ...]) -> None:
        objects = _peaks(output[0])
        objects = objects * (objects > usual)
        for key, holder, name, least in growing:
            limit = (objects * ROOM[key]).clamp(least, most)
            holder[name] = limit if torch.jit.is_tracing() else int(limit)

    try:
        with head.register_forward_hook(grow):
            yield
    finally:
        for _, holder, name, least in growing:
            holder[name] = least


def _limits(model: Any) -> tuple[Any, list[tuple[str, dict[Any, Any], Any]]]:
    """The dense head, and for each limit its key, the dict that holds it and its name there."""
    detections, after_nms, before_nms, candidates = ROOM
    if hasattr(model, "test_topk_candidates"):
        own = vars(model)
        limits = [(detections, own, "max_detections_per_image")]
        return model.head, [*limits, (candidates, own, "test_topk_candidates")]
    rpn: Any = getattr(model, "proposal_generator", None)
    if not hasattr(rpn, "rpn_head"):
        return None, []
    stages = [vars(one) for one in model.modules() if vars(one).get("test_topk_per_image", 0) > 0]
    return rpn.rpn_head, [
        *((detections, stage, "test_topk_per_image") for stage in stages),
        (after_nms, rpn.post_nms_topk, False),  # they are by `training`
        (before_nms, rpn.pre_nms_topk, False),
    ]


def _peaks(levels: list[Tensor]) -> Tensor:
    """In the fullest image, the places whose best score is sure, and beats their neighbours'."""
    best = [logits.float().amax(dim=1, keepdim=True) for logits in levels]
    peaks = [(x > _SURE) & (x >= F.max_pool2d(x, 3, stride=1, padding=1)) for x in best]
    return torch.stack([one.long().flatten(1).sum(dim=1) for one in peaks]).sum(dim=0).max()
