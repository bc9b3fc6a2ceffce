"""Which values a model's settings may have."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from detectron2 import modeling
from detectron2.config import CfgNode

from ..config import flatten
from ..errors import InputError
from ..ops import POOLINGS
from .am import AFFINITIES
from .cem import NORM_GROUPS
from .pyramid import FUSE_TYPES

_STAGES = ["res2", "res3", "res4", "res5"]
REGISTRIES = {
    "MODEL.META_ARCHITECTURE": modeling.META_ARCH_REGISTRY,
    "MODEL.BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
    "MODEL.ANCHOR_GENERATOR.NAME": modeling.ANCHOR_GENERATOR_REGISTRY,
    "MODEL.PROPOSAL_GENERATOR.NAME": modeling.PROPOSAL_GENERATOR_REGISTRY,
    "MODEL.RPN.HEAD_NAME": modeling.RPN_HEAD_REGISTRY,
    "MODEL.ROI_HEADS.NAME": modeling.ROI_HEADS_REGISTRY,
    "MODEL.ROI_BOX_HEAD.NAME": modeling.ROI_BOX_HEAD_REGISTRY,
    "MODEL.ROI_MASK_HEAD.NAME": modeling.ROI_MASK_HEAD_REGISTRY,
    "MODEL.ROI_KEYPOINT_HEAD.NAME": modeling.ROI_KEYPOINT_HEAD_REGISTRY,
    "MODEL.SEM_SEG_HEAD.NAME": modeling.SEM_SEG_HEADS_REGISTRY,
}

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
    "MODEL.ACFPN.AM.AFFINITY": _one_of(*AFFINITIES),
    "MODEL.ACFPN.AM.STRENGTH": (
        lambda factor: isinstance(factor, int | float) and 0 < factor < math.inf,
        "a positive number",
    ),
    "MODEL.FPN.OUT_CHANNELS": _GROUPED,
    "MODEL.FPN.FUSE_TYPE": _one_of(*FUSE_TYPES),
    "MODEL.FPN.NORM": _one_of(
        "", "BN", "FrozenBN", "GN", "LN", "SyncBN", "nnSyncBN", "naiveSyncBN"
    ),
    "MODEL.RESNETS.DEPTH": _one_of(18, 34, 50, 101, 152),
    "MODEL.RESNETS.RES5_DILATION": _one_of(1, 2),
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE": (lambda switches: len(switches) == 4, "four switches"),
}


def require_registered(cfg: CfgNode, keys: Iterable[str] = REGISTRIES) -> None:
    """A config only names its parts. Nothing is imported on a config's or a checkpoint's word."""
    for key in keys:
        name = attrgetter(key)(cfg)
        if name not in ("", "PrecomputedProposals") and name not in REGISTRIES[key]:
            raise InputError(
                f"{key} is {name!r}, which nothing has registered. Name the module that does with "
                "--import MODULE, or import it first in your program."
            )


def check_backbone_settings(cfg: CfgNode) -> None:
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
        key = "MODEL.RESNETS.DEFORM_ON_PER_STAGE"
        require(key, not any(values[key]), "all False for ResNet-18 and -34")
    key = "MODEL.FPN.IN_FEATURES"
    stages = values[key]
    consecutive = any(stages == _STAGES[i : i + len(stages)] for i in range(len(_STAGES)))
    require(key, bool(stages) and consecutive, f"consecutive stages of {_STAGES}")
    require(key, not (dilated and stages == ["res5"]), "res4 as well when res5 is dilated")
    key = "MODEL.RESNETS.OUT_FEATURES"
    require(key, set(stages) <= set(values[key]), f"a list with MODEL.FPN.IN_FEATURES, {stages}")
