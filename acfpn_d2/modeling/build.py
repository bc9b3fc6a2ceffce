"""From a config to the backbone: check each setting, then construct."""

from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, build_resnet_backbone

from ..config import flatten
from ..errors import InputError
from ..ops import POOLINGS
from .am import AttentionGuidedModule
from .cem import NORM_GROUPS, ContextExtractionModule
from .pyramid import ACFPN, FUSE_TYPES

# How a ResNet's weights expect to be fed and strided. No tensor's shape shows these.
RESNET_CONVENTIONS = (
    "INPUT.FORMAT",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
)
_OTHER_TRAINED_SETTINGS = (
    "MODEL.RESNETS.DEPTH",
    "MODEL.RESNETS.RES5_DILATION",
    "MODEL.FPN.FUSE_TYPE",
)
_STAGES = ["res2", "res3", "res4", "res5"]

_Rule = tuple[Callable[[Any], bool], str]


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _one_of(*choices: Any) -> _Rule:
    return (lambda value: value in choices), " or ".join(map(repr, choices))


_COUNT: _Rule = (_is_count, "a positive whole number")
_SWITCH: _Rule = (lambda value: isinstance(value, bool), "True or False")
_GROUPED: _Rule = (
    lambda value: _is_count(value) and value % NORM_GROUPS == 0,
    f"a positive multiple of {NORM_GROUPS}, for GroupNorm",
)
_RULES: dict[str, _Rule] = {
    "MODEL.ACFPN.CEM.DILATIONS": (
        lambda rates: isinstance(rates, list) and bool(rates) and all(map(_is_count, rates)),
        "a list of one or more positive whole numbers",
    ),
    "MODEL.ACFPN.CEM.DEFORMABLE": _SWITCH,
    "MODEL.ACFPN.CEM.DENSE": _SWITCH,
    "MODEL.ACFPN.CEM.GLOBAL_CONTEXT": _SWITCH,
    "MODEL.ACFPN.CEM.MID_CHANNELS": _GROUPED,
    "MODEL.ACFPN.CEM.PATH_CHANNELS": _COUNT,
    "MODEL.ACFPN.CEM.DROPOUT": (
        lambda share: isinstance(share, int | float) and 0 <= share < 1,
        "at least 0 and less than 1",
    ),
    "MODEL.ACFPN.AM.CXAM": _SWITCH,
    "MODEL.ACFPN.AM.CNAM": _SWITCH,
    "MODEL.ACFPN.AM.CXAM_CHANNELS": _COUNT,
    "MODEL.ACFPN.AM.CNAM_CHANNELS": _COUNT,
    "MODEL.ACFPN.AM.POOLING": _one_of(*POOLINGS),
    "MODEL.FPN.OUT_CHANNELS": _GROUPED,
    "MODEL.FPN.FUSE_TYPE": _one_of(*FUSE_TYPES),
    "MODEL.FPN.NORM": _one_of(
        "", "BN", "FrozenBN", "GN", "LN", "SyncBN", "nnSyncBN", "naiveSyncBN"
    ),
    "MODEL.RESNETS.DEPTH": _one_of(18, 34, 50, 101, 152),
    "MODEL.RESNETS.RES5_DILATION": _one_of(1, 2),
}


@BACKBONE_REGISTRY.register()
def build_resnet_acfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ACFPN:
    """A ResNet under an AC-FPN, from ``MODEL.RESNETS``, ``MODEL.FPN`` and ``MODEL.ACFPN``."""
    _check(cfg)
    fpn, cem, am = cfg.MODEL.FPN, cfg.MODEL.ACFPN.CEM, cfg.MODEL.ACFPN.AM
    bottom_up = build_resnet_backbone(cfg, input_shape)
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
    )


def trained_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Those of a flattened config's settings that a backbone's weights are tied to."""
    return {
        key: value
        for key, value in values.items()
        if key in RESNET_CONVENTIONS + _OTHER_TRAINED_SETTINGS
        or (key.startswith("MODEL.ACFPN.") and not key.endswith(".DROPOUT"))
    }


def _check(cfg: CfgNode) -> None:
    if "ACFPN" not in cfg.MODEL:
        raise InputError("The config has no MODEL.ACFPN. Call acfpn_d2.add_acfpn_config(cfg).")
    values = flatten(cfg)

    def require(key: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"{key} is {values[key]!r}, but must be {expected}.")

    for key, (holds, expected) in _RULES.items():
        require(key, holds(values[key]), expected)

    dilated = cfg.MODEL.RESNETS.RES5_DILATION == 2
    if cfg.MODEL.RESNETS.DEPTH < 50:
        require("MODEL.RESNETS.RES5_DILATION", not dilated, "1 for ResNet-18 and -34")
    key = "MODEL.FPN.IN_FEATURES"
    stages = values[key]
    consecutive = any(stages == _STAGES[i : i + len(stages)] for i in range(len(_STAGES)))
    require(key, bool(stages) and consecutive, f"consecutive stages of {_STAGES}")
    require(key, not (dilated and stages == ["res5"]), "res4 as well when res5 is dilated")
    key = "MODEL.RESNETS.OUT_FEATURES"
    require(key, set(stages) <= set(values[key]), f"a list with MODEL.FPN.IN_FEATURES, {stages}")
