"""From a config to a backbone: check each setting, then construct."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelP6P7

from ..config import assign, flatten
from ..errors import InputError
from .acfpn import ACFPN
from .am import AttentionGuidedModule
from .cem import ContextExtractionModule
from .checks import check_backbone_settings
from .deformable import make_deformable
from .detnet import DetNet
from .panet import BottomUpPath
from .pyramid import Pyramid

# How a ResNet's weights expect to be fed and strided. No tensor's shape shows these.
RESNET_CONVENTIONS = (
    "INPUT.FORMAT",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
)
# Without the dilation, so that a pyramid with no context can start a dilated AC-FPN.
_PYRAMID_SETTINGS = (*RESNET_CONVENTIONS, "MODEL.RESNETS.DEPTH", "MODEL.FPN.FUSE_TYPE")


@BACKBONE_REGISTRY.register()
def build_resnet_acfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """A ResNet under an AC-FPN, from ``MODEL.RESNETS``, ``MODEL.FPN`` and ``MODEL.ACFPN``."""
    return _acfpn(cfg, _resnet(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_retinanet_resnet_acfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """AC-FPN with RetinaNet's P6 and P7, which read C5."""
    resnet, last = _resnet(cfg, input_shape), cfg.MODEL.FPN.IN_FEATURES[-1]
    channels = resnet.output_shape()[last].channels
    return _acfpn(cfg, resnet, top_block=LastLevelP6P7(channels, cfg.MODEL.FPN.OUT_CHANNELS, last))


@BACKBONE_REGISTRY.register()
def build_resnet_acfpn_panet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """AC-FPN, then PANet's bottom-up path."""
    return _acfpn(cfg, _resnet(cfg, input_shape), path=_bottom_up_path(cfg))


@BACKBONE_REGISTRY.register()
def build_resnet_panet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Pyramid:
    """FPN, then PANet's bottom-up path."""
    resnet = _resnet(cfg, input_shape)
    return _pyramid(cfg, resnet, cfg.MODEL.FPN.IN_FEATURES, path=_bottom_up_path(cfg))


@BACKBONE_REGISTRY.register()
def build_detnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Pyramid:
    """DetNet under its pyramid, which reads all five of its stages."""
    resnet, norm = _resnet(cfg, input_shape), cfg.MODEL.RESNETS.NORM
    if cfg.MODEL.RESNETS.DEPTH < 50 or cfg.MODEL.FPN.IN_FEATURES != ["res2", "res3", "res4"]:
        raise InputError(
            "DetNet needs a MODEL.RESNETS.DEPTH of 50 or more, and MODEL.FPN.IN_FEATURES "
            "['res2', 'res3', 'res4'], which its two new stages follow."
        )
    # The new stages start random, and random weights diverge under FrozenBN.
    return _pyramid(cfg, DetNet(resnet, "GN" if norm == "FrozenBN" else norm), top_block=None)


def trained_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Those of a flattened config's settings that an AC-FPN's weights are tied to."""
    return {
        key: value
        for key, value in values.items()
        if key in (*_PYRAMID_SETTINGS, "MODEL.RESNETS.RES5_DILATION")
        or (key.startswith("MODEL.ACFPN.") and not key.endswith(".DROPOUT"))
    }


def _resnet(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    check_backbone_settings(cfg)
    own, rigid = cfg.MODEL.RESNETS, cfg.clone()
    assign(rigid, {"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False] * 4})
    resnet = build_resnet_backbone(rigid, input_shape)
    for stage, deformable in zip(resnet.stages, own.DEFORM_ON_PER_STAGE, strict=False):
        if deformable:
            make_deformable(stage, own.DEFORM_MODULATED, own.DEFORM_NUM_GROUPS)
    return resnet


def _bottom_up_path(cfg: CfgNode) -> BottomUpPath:
    return BottomUpPath(cfg.MODEL.FPN.OUT_CHANNELS, len(cfg.MODEL.FPN.IN_FEATURES))


def _pyramid(
    cfg: CfgNode, bottom_up: ResNet, in_features: list[str] | None = None, **parts: Any
) -> Pyramid:
    fpn, values = cfg.MODEL.FPN, flatten(cfg)
    return Pyramid(
        bottom_up,
        in_features,
        fpn.OUT_CHANNELS,
        norm=fpn.NORM,
        fuse_type=fpn.FUSE_TYPE,
        settings={key: values[key] for key in _PYRAMID_SETTINGS},
        **parts,
    )


def _acfpn(cfg: CfgNode, bottom_up: ResNet, **parts: Any) -> ACFPN:
    fpn, cem, am = cfg.MODEL.FPN, cfg.MODEL.ACFPN.CEM, cfg.MODEL.ACFPN.AM
    c5_channels = bottom_up.output_shape()[fpn.IN_FEATURES[-1]].channels
    return ACFPN(
        bottom_up,
        fpn.IN_FEATURES,
        fpn.OUT_CHANNELS,
        ContextExtractionModule(
            c5_channels,
            fpn.OUT_CHANNELS,
            dilations=cem.DILATIONS,
            deformable=cem.DEFORMABLE,
            dense=cem.DENSE,
            global_context=cem.GLOBAL_CONTEXT,
            mid_channels=cem.MID_CHANNELS,
            path_channels=cem.PATH_CHANNELS,
            dropout=cem.DROPOUT,
        ),
        AttentionGuidedModule(
            fpn.OUT_CHANNELS,
            c5_channels,
            cxam=am.CXAM,
            cnam=am.CNAM,
            cxam_channels=am.CXAM_CHANNELS,
            cnam_channels=am.CNAM_CHANNELS,
            pooling=am.POOLING,
        ),
        norm=fpn.NORM,
        fuse_type=fpn.FUSE_TYPE,
        ramp_steps=cfg.SOLVER.WARMUP_ITERS,
        settings=trained_settings(flatten(cfg)),
        **parts,
    )
