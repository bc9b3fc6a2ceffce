"""DetNet-59 (Li et al., arXiv 1804.06215): a ResNet that stays at stride 16 for two more stages."""

from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import ResNet
from detectron2.modeling.backbone import BottleneckBlock
from fvcore.nn.weight_init import c2_msra_fill
from torch import Tensor, nn

# Not res5: a ResNet's weights are matched by name, and its res5 has no counterpart here.
NEW_STAGES = ("det5", "det6")


class DetNet(ResNet):
    """
    Args:
        resnet: gives the stem and res2..res4, which keep their names.
        norm: of the two new stages.
    """

    def __init__(self, resnet: ResNet, norm: str) -> None:
        shared = ["res2", "res3", "res4"]
        super().__init__(resnet.stem, resnet.stages, out_features=shared)
        last = self.res4[-1]
        for name in NEW_STAGES:
            self.add_module(name, _dilated_stage(last.out_channels, last.conv1.out_channels, norm))

    def output_shape(self) -> dict[str, ShapeSpec]:
        shapes = super().output_shape()
        return {**shapes, **dict.fromkeys(NEW_STAGES, shapes["res4"])}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = super().forward(images)
        x = features["res4"]
        for name in NEW_STAGES:
            x = features[name] = getattr(self, name)(x)
        return features


def _dilated_stage(channels: int, inner: int, norm: str) -> nn.Sequential:
    blocks = [
        BottleneckBlock(channels, channels, bottleneck_channels=inner, norm=norm, dilation=2)
        for _ in range(3)
    ]
    # The projection is what makes a new stage of it, as the size doesn't change.
    blocks[0].shortcut = Conv2d(channels, channels, 1, bias=False, norm=get_norm(norm, channels))
    c2_msra_fill(blocks[0].shortcut)
    return nn.Sequential(*blocks)
