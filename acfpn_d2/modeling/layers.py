"""Faster subclasses of stock layers, with the same parameters and the same results."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2 import layers
from detectron2.modeling.proposal_generator import StandardRPNHead
from torch import Tensor, nn
from torchvision.ops import deform_conv2d, roi_align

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
        weight, bias, norm = self.weight, self.bias, self.norm
        if type(norm) is layers.FrozenBatchNorm2d and bias is None:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            bias = norm.bias - norm.running_mean * scale
            weight, norm = weight * scale.view(-1, 1, 1, 1), None
        x = self._conv_forward(x, weight, bias)
        if norm is not None:
            x = norm(x)
        if type(self.activation) is nn.ReLU:
            return F.relu_(x)
        return x if self.activation is None else self.activation(x)


class SparseROIAlign(layers.ROIAlign):
    def forward(self, x: Tensor, regions: Tensor) -> Tensor:
        geometry = (self.output_size, self.spatial_scale, self.sampling_ratio)
        if x.is_cpu and self.aligned and not recording():
            return sparse_roi_align(x, regions, *geometry)
        # Not the stock forward, which rounds the boxes to the map's dtype: bf16 can't hold 833.
        precise = torch.promote_types(x.dtype, torch.float32)
        return roi_align(x.to(precise), regions.to(precise), *geometry, self.aligned).to(x.dtype)


class _PortableDeformConv(nn.Module):
    """detectron2's deformable convolutions have no backward pass on the CPU; torchvision's has."""

    def forward(
        self: layers.DeformConv, x: Tensor, offset: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation)
        x = deform_conv2d(x, offset, self.weight, self.bias, *geometry, mask=mask)
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)


_SUBCLASSES: dict[type, type] = {
    nn.Conv2d: ChannelsLastConv2d,
    layers.Conv2d: FoldedConv2d,
    layers.ROIAlign: SparseROIAlign,
    layers.DeformConv: _PortableDeformConv,
    layers.ModulatedDeformConv: _PortableDeformConv,
    StandardRPNHead: SparseGradientRPNHead,
}


def speed_up(model: nn.Module) -> None:
    """Give each stock layer in ``model`` its faster class.

    The objects stay, as detectron2's modules hold theirs in plain lists too.
    """
    for module in model.modules():
        module.__class__ = _SUBCLASSES.get(type(module), type(module))
