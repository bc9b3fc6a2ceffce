"""PANet (Liu et al., arXiv 1803.01534): the bottom-up path, adaptive pooling and mask fusion.

Shape letters: R regions, C channels, S x S pooled cells.
"""

import copy
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import (
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    ROI_MASK_HEAD_REGISTRY,
    StandardROIHeads,
)
from detectron2.modeling.poolers import ROIPooler, convert_boxes_to_pooler_format
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, MaskRCNNConvUpsampleHead
from detectron2.structures import Boxes
from fvcore.nn.weight_init import c2_msra_fill, c2_xavier_fill
from torch import Tensor, nn

from ..errors import InputError


def _conv3x3(in_channels: int, channels: int, norm: str, stride: int = 1) -> Conv2d:
    after = {"norm": get_norm(norm, channels), "activation": nn.ReLU()}
    conv = Conv2d(in_channels, channels, 3, stride, 1, bias=not norm, **after)
    c2_msra_fill(conv)
    return conv


class BottomUpPath(nn.Module):
    """N2 = P2, and N(i+1) = conv(strided conv(Ni) + P(i+1)). A ``Pyramid``'s ``path``."""

    def __init__(self, channels: int = 256, levels: int = 4, norm: str = "GN") -> None:
        super().__init__()
        self.down = nn.ModuleList(_conv3x3(channels, channels, norm, 2) for _ in range(levels - 1))
        self.out = nn.ModuleList(_conv3x3(channels, channels, norm) for _ in range(levels - 1))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        path = levels[:1]
        for level, down, out in zip(levels[1:], self.down, self.out, strict=True):
            # CUDA's autocast runs GroupNorm in fp32, and the levels must share one dtype.
            path.append(out(down(path[-1]) + level).to(level.dtype))
        return path


class AllLevelPooler(nn.Module):
    """Aligns every region on each of a ``ROIPooler``'s levels: a list of (R, C, S, S)."""

    regions = staticmethod(convert_boxes_to_pooler_format)

    def __init__(self, pooler: ROIPooler) -> None:
        super().__init__()
        self.level_poolers = pooler.level_poolers

    def forward(self, levels: list[Tensor], boxes: list[Boxes]) -> list[Tensor]:
        regions = self.regions(boxes)
        return [pool(x, regions) for pool, x in zip(self.level_poolers, levels, strict=True)]


class LevelMax(nn.ModuleList):
    """A head's first layer, with its own weights for each level, merged by the maximum."""

    def __init__(self, conv: Conv2d, levels: int) -> None:
        super().__init__(copy.deepcopy(conv) for _ in range(levels))
        for own in self:
            c2_msra_fill(own)

    def forward(self, pooled: Sequence[Tensor]) -> Tensor:
        if isinstance(pooled, Tensor):
            raise InputError("PANet's heads need MODEL.ROI_HEADS.NAME PANetROIHeads.")
        return reduce(torch.maximum, (conv(x) for conv, x in zip(self, pooled, strict=True)))


@ROI_BOX_HEAD_REGISTRY.register()
class PANetBoxHead(FastRCNNConvFCHead):
    """detectron2's box head, on regions pooled from each of ``levels`` levels."""

    conv1: nn.Module

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, levels: int, **options: Any) -> None:
        super().__init__(input_shape, **options)
        if not self.conv_norm_relus:
            raise InputError("MODEL.ROI_BOX_HEAD.NUM_CONV is 0, but PANetBoxHead needs 1 or more.")
        self.conv1 = self.conv_norm_relus[0] = LevelMax(self.conv1, levels)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        levels = len(cfg.MODEL.ROI_HEADS.IN_FEATURES)
        return {**super().from_config(cfg, input_shape), "levels": levels}


@ROI_MASK_HEAD_REGISTRY.register()
class PANetMaskHead(MaskRCNNConvUpsampleHead):
    """detectron2's mask head on every level, plus one fully-connected map for all classes."""

    mask_fcn1: nn.Module

    @configurable
    def __init__(
        self, input_shape: ShapeSpec, *, levels: int, conv_norm: str = "", **options: Any
    ) -> None:
        super().__init__(input_shape, conv_norm=conv_norm, **options)
        if len(self.conv_norm_relus) < 2:
            raise InputError("PANetMaskHead needs a MODEL.ROI_MASK_HEAD.NUM_CONV of 2 or more.")
        channels = self.conv_norm_relus[-1].in_channels
        if conv_norm == "GN" and channels % 64:  # the fusion halves it, and GroupNorm has 32 groups
            raise InputError(
                f"MODEL.ROI_MASK_HEAD.CONV_DIM is {channels}, but PANet's needs a multiple of 64."
            )
        cells = input_shape.height * input_shape.width
        self.mask_fcn1 = self.conv_norm_relus[0] = LevelMax(self.mask_fcn1, levels)
        self.fusion = nn.Sequential(
            _conv3x3(channels, channels, conv_norm),
            _conv3x3(channels, channels // 2, conv_norm),
            nn.Flatten(),
            fully_connected := nn.Linear(channels // 2 * cells, 4 * cells),
            nn.ReLU(),
        )
        c2_xavier_fill(fully_connected)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        levels = len(cfg.MODEL.ROI_HEADS.IN_FEATURES)
        return {**super().from_config(cfg, input_shape), "levels": levels}

    def layers(self, x: Any) -> Tensor:
        """A list of (R, C, S, S) to logits (R, classes, 2S, 2S)."""
        *trunk, last = self.conv_norm_relus
        for conv in trunk:
            x = conv(x)
        logits = self.predictor(self.deconv_relu(self.deconv(last(x))))
        return logits + self.fusion(x).view(-1, 1, *logits.shape[2:])


@ROI_HEADS_REGISTRY.register()
class PANetROIHeads(StandardROIHeads):
    """``StandardROIHeads`` that give PANet's heads each region from every level."""

    @configurable
    def __init__(self, **options: Any) -> None:
        for part, head in (("box", PANetBoxHead), ("mask", PANetMaskHead)):
            if isinstance(options.get(f"{part}_head"), head):
                options[f"{part}_pooler"] = AllLevelPooler(options[f"{part}_pooler"])
        super().__init__(**options)
