"""From a config to a backbone: check each setting, then construct."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelP6P7

from ..config import assign, flatten, roles
from ..errors import InputError
from .acfpn import ACFPN
from .am import AttentionGuidedModule
from .cem import ContextExtractionModule
from .checks import check_backbone_settings
from .deformable import make_deformable
from .detnet import DetNet
from .fast import speed_up
from .panet import BottomUpPath
from .pyramid import Pyramid
from .timm_network import TimmNetwork


def _registered[P: Pyramid](
    build: Callable[[CfgNode, ShapeSpec], P],
) -> Callable[[CfgNode, ShapeSpec], P]:
    """Register a builder, whose backbone is then fast under anybody's meta-architecture."""

    @wraps(build)
    def build_fast(cfg: CfgNode, input_shape: ShapeSpec) -> P:
        return speed_up(build(cfg, input_shape), cfg.MODEL.get("SPEED_UPS", "auto"))

    BACKBONE_REGISTRY.register(build_fast)
    return build_fast


@_registered
def build_resnet_acfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """A ResNet under an AC-FPN, from ``MODEL.RESNETS``, ``MODEL.FPN`` and ``MODEL.ACFPN``."""
    return _acfpn(cfg, _resnet(cfg, input_shape))


@_registered
def build_timm_acfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """timm's network ``MODEL.TIMM.NAME`` under an AC-FPN."""
    return _acfpn(cfg, _timm_network(cfg))


@_registered
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Pyramid:
    """timm's network ``MODEL.TIMM.NAME`` under a plain FPN."""
    return _pyramid(cfg, _timm_network(cfg))


@_registered
def build_retinanet_resnet_acfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """AC-FPN with RetinaNet's P6 and P7, which read C5."""
    resnet, last = _resnet(cfg, input_shape), cfg.MODEL.FPN.IN_FEATURES[-1]
    channels = resnet.output_shape()[last].channels
    return _acfpn(cfg, resnet, top_block=LastLevelP6P7(channels, cfg.MODEL.FPN.OUT_CHANNELS, last))


@_registered
def build_resnet_acfpn_panet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """AC-FPN, then PANet's bottom-up path."""
    return _acfpn(cfg, _resnet(cfg, input_shape), path=_bottom_up_path(cfg))


@_registered
def build_resnet_panet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Pyramid:
    """FPN, then PANet's bottom-up path."""
    resnet = _resnet(cfg, input_shape)
    return _pyramid(cfg, resnet, cfg.MODEL.FPN.IN_FEATURES, path=_bottom_up_path(cfg))


@_registered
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


def _tied_settings(cfg: CfgNode) -> dict[str, Any]:
    return roles.having(flatten(cfg), roles.CONVENTION, roles.BACKBONE)


def _resnet(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    check_backbone_settings(cfg)
    own, rigid = cfg.MODEL.RESNETS, cfg.clone()
    assign(rigid, {"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False] * 4})
    resnet = build_resnet_backbone(rigid, input_shape)
    for stage, deformable in zip(resnet.stages, own.DEFORM_ON_PER_STAGE, strict=False):
        if deformable:
            make_deformable(stage, own.DEFORM_MODULATED, own.DEFORM_NUM_GROUPS)
    return resnet


def _timm_network(cfg: CfgNode) -> TimmNetwork:
    check_backbone_settings(cfg)
    return TimmNetwork(cfg.MODEL.TIMM.NAME, cfg.MODEL.FPN.IN_FEATURES, cfg.MODEL.BACKBONE.FREEZE_AT)


def _bottom_up_path(cfg: CfgNode) -> BottomUpPath:
    return BottomUpPath(cfg.MODEL.FPN.OUT_CHANNELS, len(cfg.MODEL.FPN.IN_FEATURES))


def _pyramid(
    cfg: CfgNode, bottom_up: Backbone, in_features: list[str] | None = None, **parts: Any
) -> Pyramid:
    # Without these, so that a pyramid with no context can start a dilated AC-FPN.
    open_keys = ("MODEL.ACFPN.", "MODEL.RESNETS.RES5_DILATION")
    settings = {key: v for key, v in _tied_settings(cfg).items() if not key.startswith(open_keys)}
    fpn = cfg.MODEL.FPN
    return Pyramid(
        bottom_up,
        in_features,
        fpn.OUT_CHANNELS,
        norm=fpn.NORM,
        fuse_type=fpn.FUSE_TYPE,
        settings=settings,
        **parts,
    )


def _keywords(section: CfgNode) -> dict[str, Any]:
    return {key.lower(): value for key, value in section.items()}


def _acfpn(cfg: CfgNode, bottom_up: Backbone, **parts: Any) -> ACFPN:
    fpn, cem, am = cfg.MODEL.FPN, cfg.MODEL.ACFPN.CEM, cfg.MODEL.ACFPN.AM
    c5_channels = bottom_up.output_shape()[fpn.IN_FEATURES[-1]].channels
    return ACFPN(
        bottom_up,
        fpn.IN_FEATURES,
        fpn.OUT_CHANNELS,
        ContextExtractionModule(c5_channels, fpn.OUT_CHANNELS, **_keywords(cem)),
        AttentionGuidedModule(fpn.OUT_CHANNELS, c5_channels, **_keywords(am)),
        norm=fpn.NORM,
        fuse_type=fpn.FUSE_TYPE,
        ramp_steps=cfg.SOLVER.WARMUP_ITERS,
        settings=_tied_settings(cfg),
        **parts,
    )
