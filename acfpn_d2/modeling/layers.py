"""Faster subclasses of stock layers, with the same parameters and the same results."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2 import layers
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.modeling.roi_heads import BaseKeypointRCNNHead
from torch import Tensor, nn
from torchvision.ops import roi_align

from ..ops import channels_last_conv, recording, sparse_roi_align
from .rpn_head import SparseGradientRPNHead


class ChannelsLastConv2d(nn.Conv2d):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode != "zeros" or x.ndim != 4:
            return super()._conv_forward(x, weight, bias)
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        return channels_last_conv(x, weight, bias, geometry)


class FoldedConv2d(layers.Conv2d, ChannelsLastConv2d):
    """Folds a FrozenBN into the weights on each call, so that no stale copy of them can exist."""

    norm: Any
    activation: Any

    def forward(self, x: Tensor) -> Tensor:
        if not recording() and x.numel() == 0:  # no regions: the stock layer checks its norm
            return super().forward(x)
        if type(self.norm) is layers.FrozenBatchNorm2d and self.bias is None:
            x = self._with_frozen_norm(x)
        else:
            x = self._conv_forward(x, self.weight, self.bias)
            x = x if self.norm is None else self.norm(x)
        if type(self.activation) is nn.ReLU:
            return F.relu_(x)
        return x if self.activation is None else self.activation(x)

    def _with_frozen_norm(self, x: Tensor) -> Tensor:
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        shift = self.norm.bias - self.norm.running_mean * scale
        if recording() or x[:, 0].numel() > self.weight[0].numel():
            return self._conv_forward(x, self.weight * scale.view(-1, 1, 1, 1), shift)
        # A small map has fewer values to scale than the weights have.
        x = self._conv_forward(x, self.weight, None)
        return x.mul_(scale.view(-1, 1, 1)).add_(shift.view(-1, 1, 1))


class SparseROIAlign(layers.ROIAlign):
    def forward(self, x: Tensor, regions: Tensor) -> Tensor:
        geometry = (self.output_size, self.spatial_scale, self.sampling_ratio)
        if x.is_cpu and self.aligned and not recording():
            return sparse_roi_align(x, regions, *geometry)
        # Not the stock forward, which rounds the boxes to the map's dtype: bf16 can't hold 833.
        precise = torch.promote_types(x.dtype, torch.float32)
        return roi_align(x.to(precise), regions.to(precise), *geometry, self.aligned).to(x.dtype)


_SUBCLASSES: dict[type, type] = {
    nn.Conv2d: ChannelsLastConv2d,
    layers.Conv2d: FoldedConv2d,
    layers.ROIAlign: SparseROIAlign,
    StandardRPNHead: SparseGradientRPNHead,
}


_KNOWN_PACKAGES = ("torch.nn.", "detectron2.layers.", "detectron2.modeling.", "acfpn_d2.")


def speed_up(part: nn.Module) -> bool:
    """Give each stock layer in ``part`` its faster class, and say whether that was done.

    A part with other people's modules is left alone: their ``view`` may not take channels-last.
    The objects stay, as detectron2's modules hold theirs in plain lists too.
    """
    modules = list(part.modules())
    if not all(type(module).__module__.startswith(_KNOWN_PACKAGES) for module in modules):
        return False
    # The keypoint loss has such a view.
    kept = {m for head in modules if isinstance(head, BaseKeypointRCNNHead) for m in head.modules()}
    for module in set(modules) - kept:
        module.__class__ = _SUBCLASSES.get(type(module), type(module))
    return True
