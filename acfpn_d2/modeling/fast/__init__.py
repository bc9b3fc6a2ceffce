"""Faster twins of stock layers, and the one function that puts them into a model."""

from detectron2.layers import Conv2d, ROIAlign
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import BaseKeypointRCNNHead
from torch import nn

from ..methods import NONE, Methods, Switched
from ..pyramid import Pyramid
from ..timm_network import TimmNetwork
from .layers import ChannelsLastConv2d, DepthwiseConv2d, FoldedConv2d, SparseROIAlign
from .matching import BlockMatchingRPN
from .rpn_head import SparseGradientRPNHead

_KNOWN_PACKAGES = ("torch.nn.", "detectron2.layers.", "detectron2.modeling.", "acfpn_d2.")
TWINS: dict[type, type] = {
    nn.Conv2d: ChannelsLastConv2d,
    Conv2d: FoldedConv2d,
    ROIAlign: SparseROIAlign,
    RPN: BlockMatchingRPN,
    StandardRPNHead: SparseGradientRPNHead,
}


def speed_up[Model: nn.Module](model: Model, speed_ups: str = "auto") -> Model:
    """Give a built detector or backbone the methods that ``MODEL.SPEED_UPS`` names, in place.

    A part that holds other people's modules keeps its stock layers, and is given maps in the stock
    layout if it is a head: their ``view`` may not take channels-last.
    """
    methods, backbone = Methods.parse(speed_ups), getattr(model, "backbone", model)
    heads = [] if backbone is model else [part for part in model.children() if part is not backbone]
    heads_known = all(map(_is_known, heads))
    if isinstance(backbone, Pyramid):
        backbone.head_methods = methods if heads and heads_known else NONE
        trunk = [part for name, part in backbone.named_children() if name not in ("cem", "am")]
        rest = [part for part in backbone.children() if part not in trunk]
    else:  # it would hand its layout on to the heads
        trunk, rest = [backbone] if heads_known else [], []

    if methods != NONE:
        for part in filter(_is_known, [*trunk, *rest, *heads]):
            _use_twins(part)
        for network in (part for part in trunk if isinstance(part, TimmNetwork)):
            for conv in filter(DepthwiseConv2d.suits, network.modules()):
                conv.__class__ = DepthwiseConv2d
    for module in model.modules():
        if isinstance(module, Switched):
            module.methods = methods
    for conv in (module for part in trunk for module in part.modules()):
        has_group_norm = isinstance(getattr(conv, "norm", None), nn.GroupNorm)
        if isinstance(conv, ChannelsLastConv2d) and not has_group_norm:
            conv.layout = "channels_last"
    return model


def _is_known(part: nn.Module) -> bool:
    return all(type(module).__module__.startswith(_KNOWN_PACKAGES) for module in part.modules())


def _use_twins(module: nn.Module) -> None:
    if isinstance(module, BaseKeypointRCNNHead):  # its loss has a view too
        return
    # The objects stay, as detectron2's modules hold theirs in plain lists too.
    module.__class__ = TWINS.get(type(module), type(module))
    for child in module.children():
        _use_twins(child)
