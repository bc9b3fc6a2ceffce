"""torch's convolution, with each of its passes in the layout that is fastest for it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .tracing import exporting, recording

# oneDNN's channels-last weight gradient has no AVX2 kernel, and its fallback is up to 4x slower.
_SLOW_WEIGHT_GRADIENT = torch.backends.cpu.get_cpu_capability() == "AVX2"
_POINTWISE = ((1, 1), (0, 0), (1, 1), 1)
_VECTOR = 16  # floats in an AVX-512 register


def channels_last_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, geometry: tuple[Any, ...] = _POINTWISE
) -> Tensor:
    """``conv2d``, channels-last. ``geometry`` is the stride, padding, dilation and groups."""
    eager_cpu = not recording() and x.is_cpu
    in_channels, kernel = weight.shape[1:3]
    # Rearranging a small map is cheaper than rearranging the weights.
    small = eager_cpu and kernel > 1 and 2 * x.numel() < weight.numel()
    # Channels-last, oneDNN's weight gradient overruns its buffer for these, and is wrong or hangs.
    unsafe = geometry[0] != (1, 1) and not exporting() and kernel == 1 and in_channels < _VECTOR
    if small or unsafe:
        out = F.conv2d(x.contiguous(), weight, bias, *geometry)
        return out.contiguous(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last)
    mixed = (
        _SLOW_WEIGHT_GRADIENT
        and eager_cpu
        and torch.is_grad_enabled()
        and weight.requires_grad
        and not isinstance(geometry[1], str)
        and not torch.is_autocast_enabled("cpu")
    )
    return (_MixedLayoutConv.apply if mixed else F.conv2d)(x, weight, bias, *geometry)


class _MixedLayoutConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return F.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, _, needs_bias = ctx.needs_input_grad[:3]
        *spacing, groups = ctx.geometry

        def gradients(layout: torch.memory_format, *wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
            maps = (one.contiguous(memory_format=layout) for one in (grad, x))
            return torch.ops.aten.convolution_backward(
                *maps, weight, weight.shape[:1], *spacing, False, (0, 0), groups, wanted
            )

        grad_x = gradients(torch.channels_last, True, False, False)[0] if needs_x else None
        if weight.shape[2:] == (1, 1) and ctx.geometry == _POINTWISE:
            grad_rows, rows = (one.permute(0, 2, 3, 1).flatten(0, 2) for one in (grad, x))
            grad_weight = (grad_rows.T @ rows).view_as(weight)
        else:
            grad_weight = gradients(torch.contiguous_format, False, True, False)[1]
        grad_bias = grad.sum(dim=(0, 2, 3)) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None, None
