"""Modules and builders. Constructors take plain arguments; only the builders read a config."""

from .acfpn import ACFPN
from .am import AttentionGuidedModule
from .build import build_resnet_acfpn_backbone
from .cem import ContextExtractionModule
from .detectors import ACFPNRCNN, ACFPNRetinaNet
from .fast import speed_up
from .panet import BottomUpPath
from .pyramid import Pyramid

__all__ = [
    "ACFPN",
    "ACFPNRCNN",
    "ACFPNRetinaNet",
    "AttentionGuidedModule",
    "BottomUpPath",
    "ContextExtractionModule",
    "Pyramid",
    "build_resnet_acfpn_backbone",
    "speed_up",
]
