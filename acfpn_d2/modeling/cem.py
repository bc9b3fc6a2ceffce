"""CEM, the context extraction module.

Shape letters: B images, C channels, H x W positions.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops import (
    concat_conv1x1,
    deform_conv3x3,
    exporting,
    narrow_conv3x3,
    precise_deform_conv2d,
    recording,
)
from .methods import Switched

NORM_GROUPS = 32
_WORTH_REPEATING = 2**19  # values. Below, memory is no concern and time is


class ConcatConvNorm(nn.Conv2d, Switched):
    """A 1x1 convolution without bias over several maps side by side, then GroupNorm."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1, bias=False)
        self.norm = nn.GroupNorm(NORM_GROUPS, out_channels)
        c2_xavier_fill(self)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.norm(self.unnormed(*parts))

    def unnormed(self, *parts: Tensor) -> Tensor:
        if self.methods.use("split_concat", parts[0]):
            return concat_conv1x1(parts, self.weight)
        maps = [part.expand(-1, -1, *parts[0].shape[2:]) for part in parts]
        return F.conv2d(torch.cat(maps, dim=1), self.weight)


class ContextPath(Switched):
    """One path: reduce the channels, then a dilated 3x3 convolution that may be deformable."""

    def __init__(
        self,
        in_channels: int,
        mid_channels: int,
        out_channels: int,
        dilation: int,
        deformable: bool,
        dropout: float,
    ) -> None:
        super().__init__()

        def dilated_conv(channels: int) -> nn.Conv2d:
            return nn.Conv2d(mid_channels, channels, 3, padding=dilation, dilation=dilation)

        self.dilation = dilation
        self.reduce = ConcatConvNorm(in_channels, mid_channels)
        self.offset = dilated_conv(18) if deformable else None
        self.conv = dilated_conv(out_channels)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        c2_xavier_fill(self.conv)
        if self.offset is not None:
            for parameter in self.offset.parameters():
                nn.init.zeros_(parameter)

    def forward(self, *parts: Tensor) -> Tensor:
        x = self.reduce.unnormed(*parts)
        is_large = not recording() and x.requires_grad and x.numel() > _WORTH_REPEATING
        if is_large and self.offset is not None and self.methods.use("repeated_paths", x):
            x = checkpoint(self._sampled, x, use_reentrant=False, preserve_rng_state=False)
        else:
            x = self._sampled(x)
        return self.dropout(F.relu(x))

    def _sampled(self, reduced: Tensor) -> Tensor:
        x = F.relu_(self.reduce.norm(reduced))
        return self.conv(x) if self.offset is None else self._deformed(x, self.offset)

    def _deformed(self, x: Tensor, offset_conv: nn.Conv2d) -> Tensor:
        rate, weights = self.dilation, (self.conv.weight, self.conv.bias)
        if self.methods.use("narrow_conv", x):
            offset = narrow_conv3x3(x, offset_conv.weight, offset_conv.bias, rate)
        else:
            offset = offset_conv(x)
        if self.methods.use("sampled_table", x) or exporting():  # runtimes lack torchvision's
            return deform_conv3x3(x, offset, *weights, rate)
        return precise_deform_conv2d(x, offset, *weights, padding=rate, dilation=rate)


class ContextExtractionModule(Switched):
    """Paths of growing dilation over C5, and its global mean, fused into one map.

    Args:
        in_channels: the width of C5.
        out_channels: the width of the result; a multiple of 32.
        dilations: one path for each rate.
        deformable: the paths learn where to sample.
        dense: a path also reads the outputs of the paths before it.
        global_context: add a branch on the mean of C5.
        mid_channels: a path's width after its reduction; a multiple of 32.
        path_channels: the output width of each path and of the global branch.
        dropout: the share of a path's outputs that is dropped in training.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int = 256,
        *,
        dilations: Sequence[int] = (3, 6, 12, 18, 24),
        deformable: bool = True,
        dense: bool = True,
        global_context: bool = True,
        mid_channels: int = 512,
        path_channels: int = 256,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.dense = dense
        growth = path_channels if dense else 0
        self.paths = nn.ModuleList(
            ContextPath(
                in_channels + i * growth, mid_channels, path_channels, rate, deformable, dropout
            )
            for i, rate in enumerate(dilations)
        )
        self.global_context = nn.Conv2d(in_channels, path_channels, 1) if global_context else None
        if self.global_context is not None:
            c2_xavier_fill(self.global_context)
        self.fuse = ConcatConvNorm((len(dilations) + global_context) * path_channels, out_channels)

    def forward(self, c5: Tensor) -> Tensor:
        """C5 (B, in_channels, H, W) to the context F (B, out_channels, H, W)."""
        c5 = self.in_layout(c5)
        branches: list[Tensor] = []
        for path in self.paths:
            branches.append(path(c5, *branches) if self.dense else path(c5))
        if self.global_context is not None:
            branches.append(F.relu(self.global_context(c5.mean(dim=(2, 3), keepdim=True))))
        return self.fuse(*branches)
