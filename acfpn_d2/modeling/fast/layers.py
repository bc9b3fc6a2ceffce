"""Faster subclasses of stock layers, with the same parameters and the same results."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2 import layers
from torch import Tensor, nn

from ...ops import channels_last_conv, depthwise_conv, recording, sparse_roi_align
from ..methods import Switched

_WIDE = 1024  # products for each result, beside which scaling that result costs nothing


class ChannelsLastConv2d(nn.Conv2d, Switched):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode != "zeros" or x.ndim != 4 or not self.methods.use(self.layout, x):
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
        foldable = type(self.norm) is layers.FrozenBatchNorm2d and self.bias is None
        if foldable and self.methods.use("folded_norm", x):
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
        if recording() or not self._scales_result(x):
            return self._conv_forward(x, self.weight * scale.view(-1, 1, 1, 1), shift)
        x = self._conv_forward(x, self.weight, None)
        return x.mul_(scale.view(-1, 1, 1)).add_(shift.view(-1, 1, 1))

    def _scales_result(self, x: Tensor) -> bool:
        """A small map has fewer values than the weights. The backward pass would keep a copy."""
        fan_in = self.weight[0].numel()
        return x[:, 0].numel() <= fan_in or (x.requires_grad and fan_in >= _WIDE)


class DepthwiseConv2d(nn.Conv2d, Switched):
    @staticmethod
    def suits(conv: nn.Module) -> bool:
        if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros":
            return False
        reach = conv.kernel_size[0] // 2
        geometry = (conv.kernel_size, conv.padding, conv.stride, conv.dilation)
        keeps_size = geometry == ((2 * reach + 1,) * 2, (reach, reach), (1, 1), (1, 1))
        return keeps_size and reach > 1 and conv.groups == conv.in_channels == conv.out_channels

    def forward(self, x: Tensor) -> Tensor:
        learning = self.weight.requires_grad and torch.is_grad_enabled() and not recording()
        if learning and self.methods.use("depthwise_gradient", x):
            return depthwise_conv(x, self.weight, self.bias)
        return super().forward(x)


class SparseROIAlign(layers.ROIAlign, Switched):
    def forward(self, x: Tensor, regions: Tensor) -> Tensor:
        if not self.aligned or recording() or not self.methods.use("sparse_roi_align", x):
            return super().forward(x, regions)
        geometry: Any = (self.output_size, self.spatial_scale, self.sampling_ratio)
        return sparse_roi_align(x, regions, *geometry)
