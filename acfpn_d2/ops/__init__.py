"""Stateless tensor functions, on torch and torchvision alone.

Shape letters: B images, C channels, H x W = N positions.
"""

from .concat_conv import concat_conv1x1
from .conv import channels_last_conv
from .deform_conv import deform_conv3x3, precise_deform_conv2d
from .depthwise_conv import depthwise_conv
from .gate import POOLINGS, attention_gate
from .narrow_conv import narrow_conv3x3
from .roi_align import sparse_roi_align
from .tracing import exporting, recording
