"""Matching anchors to objects without the whole matrix of their overlaps.

For 3,000 objects and 160,000 anchors, detectron2 would ask for 4 GB in one tensor.
"""

from typing import Any

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor

from ..methods import Switched

_PAIRS_AT_ONCE = 2**23
_PAIRS_IN_CACHE = 2**18


def is_crowded(anchors: list[Boxes], truths: list[Instances]) -> bool:
    return sum(map(len, anchors)) * max(map(len, truths)) > 4 * _PAIRS_AT_ONCE


def _overlaps(objects: Tensor, anchors: Tensor) -> Tensor:
    """``pairwise_iou``, to the bit. Its pairs of coordinates keep it from using vectors."""
    left, top, right, bottom = objects.T[:, :, None]
    lefts, tops, rights, bottoms = anchors.T.contiguous()
    shared = torch.minimum(right, rights).sub_(torch.maximum(left, lefts)).clamp_(min=0)
    shared *= torch.minimum(bottom, bottoms).sub_(torch.maximum(top, tops)).clamp_(min=0)
    both = (right - left) * (bottom - top) + (rights - lefts) * (bottoms - tops)
    return shared.div_(both.sub_(shared)).nan_to_num_(0)


def match(matcher: Matcher, objects: Boxes, anchors: Boxes) -> tuple[Tensor, Tensor]:
    """``matcher(pairwise_iou(objects, anchors))``: each anchor's object, and its label."""
    if not len(objects):
        return matcher(pairwise_iou(objects, anchors))
    pairs = _PAIRS_IN_CACHE if anchors.tensor.is_cpu else _PAIRS_AT_ONCE
    blocks = anchors.tensor.split(max(pairs // len(objects), 256))
    by_threshold = Matcher(matcher.thresholds[1:-1], matcher.labels)
    matches, labels, bests = [], [], []
    for block in blocks:
        overlaps = _overlaps(objects.tensor, block)
        own_matches, own_labels = by_threshold(overlaps)
        matches.append(own_matches)
        labels.append(own_labels)
        bests.append(overlaps.amax(dim=1))
    if matcher.allow_low_quality_matches:  # each object's best anchors are positive too
        best = torch.stack(bests).amax(dim=0)
        for block, own_labels, own_best in zip(blocks, labels, bests, strict=True):
            here = own_best == best
            own_labels[(_overlaps(objects.tensor[here], block) == best[here, None]).any(dim=0)] = 1
    return torch.cat(matches), torch.cat(labels)


class BlockMatchingRPN(RPN, Switched):
    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], truths: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        pays = anchors[0].tensor.is_cpu or is_crowded(anchors, truths)
        if not (pays and self.methods.use("blocked_match", anchors[0].tensor)):
            return super().label_and_sample_anchors(anchors, truths)
        rpn: Any = self
        every, sampled, targets = Boxes.cat(anchors), [], []
        for truth in truths:
            matches, labels = match(rpn.anchor_matcher, truth.gt_boxes, every)
            if rpn.anchor_boundary_thresh >= 0:
                labels[~every.inside_box(truth.image_size, rpn.anchor_boundary_thresh)] = -1
            sampled.append(rpn._subsample_labels(labels))
            boxes = truth.gt_boxes.tensor
            targets.append(boxes[matches] if len(truth) else torch.zeros_like(every.tensor))
        return sampled, targets
