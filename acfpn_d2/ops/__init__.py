"""Stateless tensor functions, on torch alone.

Shape letters: B images, C channels, H x W = N positions.
"""

from .concat_conv import concat_conv1x1
from .deform_conv import deform_conv3x3
from .gate import POOLINGS, attention_gate
from .narrow_conv import narrow_conv3x3

__all__ = ["POOLINGS", "attention_gate", "concat_conv1x1", "deform_conv3x3", "narrow_conv3x3"]
