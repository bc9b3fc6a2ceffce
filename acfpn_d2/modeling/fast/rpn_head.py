"""An RPN head whose backward pass skips the positions that the loss never read.

The loss reads 256 anchors of an image's 270,000, so the dense backward pass, a tenth of a training
step's arithmetic, multiplies almost only zeros.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.proposal_generator import StandardRPNHead
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...ops import recording
from ..methods import Switched


class SparseGradientRPNHead(StandardRPNHead, Switched):
    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        one_conv = isinstance(self.conv, nn.Conv2d) and self.conv.norm is None
        learning = self.training and torch.is_grad_enabled() and not recording()
        if not (one_conv and learning and self.methods.use("sparse_rpn", features[0])):
            return super().forward(features)
        convs: Any = (self.conv, self.objectness_logits, self.anchor_deltas)
        parameters = [one for conv in convs for one in (conv.weight, conv.bias)]
        dense = super().forward
        levels = (_SparseGradient.apply(dense, x, *parameters) for x in features)
        logits, deltas = zip(*levels, strict=True)
        return list(logits), list(deltas)


class _SparseGradient(torch.autograd.Function):
    """The backward pass runs the head again, on the 3x3 patches whose outputs have a gradient."""

    @staticmethod
    def forward(ctx: Any, dense: Any, x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, *parameters)
        (logits,), (deltas,) = dense([x])
        return logits, deltas

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = torch.cat(grads, dim=1).permute(0, 2, 3, 1)
        image, row, column = grad.ne(0).any(dim=3).nonzero(as_tuple=True)
        inputs = [one.detach().requires_grad_() for one in ctx.saved_tensors]
        x, weight, bias, *outputs = inputs
        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            patches = _patches(x, image, row, column).to(weight.dtype)
            hidden = F.relu(F.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias))
            out = F.linear(hidden, torch.cat(outputs[::2]).flatten(1), torch.cat(outputs[1::2]))
        return None, *torch.autograd.grad(out, inputs, grad[image, row, column].to(out.dtype))


def _patches(x: Tensor, image: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """The zero-padded 3x3 patch around each of K positions: (K, 9 * C)."""
    _, channels, height, width = x.shape
    step = torch.arange(-1, 2, device=x.device)
    y, x_ = row.view(-1, 1, 1) + step[:, None], column.view(-1, 1, 1) + step
    inside = (y >= 0) & (y < height) & (x_ >= 0) & (x_ < width)
    cells = ((image.view(-1, 1, 1) * height + y) * width + x_) * inside
    table = x.permute(0, 2, 3, 1).reshape(-1, channels)
    return (table.index_select(0, cells.flatten()) * inside.view(-1, 1)).view(-1, 9 * channels)
