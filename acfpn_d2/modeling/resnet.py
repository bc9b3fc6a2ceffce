"""detectron2's ResNet, with its layers exchanged for subclasses. The parameters are the same."""

from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn
from torchvision.ops import deform_conv2d


class PortableDeformConv(nn.Module):
    """detectron2's deformable convolutions have no backward pass on the CPU; torchvision's has."""

    def __init__(self, conv: DeformConv | ModulatedDeformConv) -> None:
        super().__init__()
        self.weight, self.bias, self.norm = conv.weight, conv.bias, conv.norm
        self.geometry = (conv.stride, conv.padding, conv.dilation)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        x = deform_conv2d(x, offset, self.weight, self.bias, *self.geometry, mask=mask)
        return x if self.norm is None else self.norm(x)


def exchange_layers(resnet: nn.Module) -> None:
    for block in list(resnet.modules()):
        for name, layer in block.named_children():
            if type(layer) in (DeformConv, ModulatedDeformConv):
                setattr(block, name, PortableDeformConv(layer))
