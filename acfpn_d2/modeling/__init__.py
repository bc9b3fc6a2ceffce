"""Modules and builders. Constructors take plain arguments; only the builders read a config."""

from .am import AttentionGuidedModule
from .build import build_resnet_acfpn_backbone
from .cem import ContextExtractionModule
from .pyramid import ACFPN
from .rcnn import ACFPNRCNN

__all__ = [
    "ACFPN",
    "ACFPNRCNN",
    "AttentionGuidedModule",
    "ContextExtractionModule",
    "build_resnet_acfpn_backbone",
]
