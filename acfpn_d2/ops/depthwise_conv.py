"""A depthwise convolution whose weight gradient is itself a depthwise convolution.

oneDNN has a fast weight gradient only for 3x3 kernels. For a ConvNeXt's 7x7, its fallback takes
half of the network's training time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def depthwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``conv2d`` that keeps the size of x (B, C, H, W). weight is (C, 1, K, K), with K odd."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _DepthwiseConv.apply(x, weight, bias)


class _DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        channels, reach = len(weight), weight.shape[-1] // 2
        grad_x = grad_weight = None
        if needs_x:
            grad_x = F.conv2d(grad, weight.flip(2, 3), padding=reach, groups=channels)
        if needs_weight:  # each image's gradient is the kernel that slides over its input
            pairs = zip(F.pad(x, [reach] * 4).split(1), grad[:, :, None], strict=True)
            parts = [F.conv2d(image, kernel, groups=channels) for image, kernel in pairs]
            grad_weight = torch.cat(parts).sum(dim=0)[:, None]
        return grad_x, grad_weight, grad.sum(dim=(0, 2, 3)) if needs_bias else None
