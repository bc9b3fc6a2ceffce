"""Deformable 3x3 convolution: project, then sample."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import deform_conv2d

from .conv import channels_last_conv
from .tracing import exporting

TAPS = 9


def precise_deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    """torchvision's ``deform_conv2d``, in the weights' dtype: the CPU has no 16-bit kernel."""
    wide, offset = x.to(weight.dtype), offset.to(weight.dtype)
    mask = None if mask is None else mask.to(weight.dtype)
    with torch.autocast("cpu", enabled=False):  # it would narrow the kernel's own products
        return deform_conv2d(wide, offset, weight, bias, mask=mask, **geometry).to(x.dtype)


def deform_conv3x3(
    x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, dilation: int
) -> Tensor:
    """torchvision's ``deform_conv2d`` at stride 1, with the padding that keeps the map's size.

    Bilinear sampling is linear, so it commutes with each tap's weight matrix. One 1x1 convolution
    makes a table with a row for each position and tap; an output is a weighted sum of 36 rows.

    Args:
        x: (B, C, H, W).
        offset: (B, 18, H, W), a (dy, dx) pair for each tap, taps in row-major order.
        weight: (C_out, C, 3, 3).
        bias: (C_out,).

    Returns:
        (B, C_out, H, W), channels-last.
    """
    batch, _, height, width = x.shape
    if not exporting() and offset.shape != (batch, 2 * TAPS, height, width):
        raise ValueError(f"offset is {tuple(offset.shape)}, not {(batch, 2 * TAPS, height, width)}")
    out_channels = weight.shape[0]

    projection = weight.permute(2, 3, 0, 1).flatten(0, 2)
    if exporting():  # a runtime would turn the whole table to channels-first and back
        projected = x.permute(0, 2, 3, 1) @ projection.T
    else:  # a convolution, not a matmul: on CUDA only convolutions use TF32 by default
        projected = channels_last_conv(x, projection[..., None, None]).permute(0, 2, 3, 1)
    table = projected.reshape(-1, out_channels)

    # At least fp32: bf16 cannot hold a coordinate such as 83.4, and CUDA's embedding_bag has no
    # bf16 gradient for the rows' weights.
    precise = torch.promote_types(table.dtype, torch.float32)
    rows, row_weights = _bilinear_rows(offset.to(precise), dilation)
    if exporting():  # ONNX has embedding_bag only as a Loop
        out = (row_weights[:, None] @ F.embedding(rows, table.to(precise)))[:, 0]
    else:
        out = F.embedding_bag(rows, table.to(precise), mode="sum", per_sample_weights=row_weights)
    out = out.view(batch, height, width, out_channels).permute(0, 3, 1, 2)
    # The bias last: on the rows, OpenVINO 2026 folds it wrongly into a rounding to 8 bits.
    return (out if bias is None else out + bias[:, None, None]).to(table.dtype)


def _bilinear_rows(offset: Tensor, dilation: int) -> tuple[Tensor, Tensor]:
    """The table rows that each position sums, and their weights: both (B * N, 36)."""
    batch, _, height, width = offset.shape
    dy, dx = offset.permute(0, 2, 3, 1).reshape(batch, height, width, TAPS, 2).unbind(-1)

    def arange(count: int) -> Tensor:
        return torch.arange(count, device=offset.device)

    tap = arange(TAPS)
    y, y_weight = _neighbours(arange(height)[:, None, None] + (tap // 3 - 1) * dilation, dy, height)
    x, x_weight = _neighbours(arange(width)[:, None] + (tap % 3 - 1) * dilation, dx, width)

    line_start = (arange(batch).view(-1, 1, 1, 1) * height + y) * (width * TAPS)
    rows = line_start[:, None] + (x * TAPS + tap)
    weights = y_weight[:, None] * x_weight

    def by_position(corners: Tensor) -> Tensor:
        return corners.reshape(4, -1, TAPS).transpose(0, 1).reshape(-1, 4 * TAPS)

    return by_position(rows), by_position(weights)


def _neighbours(origin: Tensor, shift: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The two cells around ``origin + shift`` on one axis and their weights, stacked on dim 0.

    A cell outside the map has weight 0. A non-finite shift gives a valid cell and a NaN weight, so
    that divergence shows in the loss and not as an index error.
    """
    whole = shift.detach().floor()
    fraction = shift - whole
    low = origin + whole
    cells = torch.stack([low, low + 1])
    clamped = cells.nan_to_num().clamp(0, size - 1)
    return clamped.long(), torch.stack([1 - fraction, fraction]) * (cells == clamped)
