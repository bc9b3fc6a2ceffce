"""detectron2's deformable ResNet stages, on torchvision's operator.

detectron2's own has no backward pass on the CPU, and can't be built without its compiled part.
"""

from collections.abc import Iterable
from typing import Any

from detectron2.layers import Conv2d
from detectron2.modeling.backbone.resnet import DeformBottleneckBlock
from torch import Tensor, nn

from ..ops import precise_deform_conv2d


class _DeformConv2d(Conv2d):
    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        x = precise_deform_conv2d(x, offset, self.weight, self.bias, mask, **geometry)
        return x if self.norm is None else self.norm(x)


def make_deformable(stage: Iterable[Any], modulated: bool, groups: int) -> None:
    """Turn a stage's bottleneck blocks into ``DeformBottleneckBlock``s, with zero offsets."""
    for block in stage:
        conv2, conv3 = block.conv2, block.conv3
        geometry = (conv2.stride, conv2.padding, conv2.dilation)
        offset = Conv2d(conv2.in_channels, (27 if modulated else 18) * groups, 3, *geometry)
        for parameter in offset.parameters():
            nn.init.zeros_(parameter).requires_grad_(conv2.weight.requires_grad)
        # In the stock block's order, which a saved optimizer's state follows.
        del block.conv2, block.conv3
        block.conv2_offset, block.conv2, block.conv3 = offset, conv2, conv3
        block.__class__, conv2.__class__ = DeformBottleneckBlock, _DeformConv2d
        block.deform_modulated = modulated
