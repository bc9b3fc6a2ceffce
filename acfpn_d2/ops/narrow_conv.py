"""A dilated 3x3 convolution with few output channels."""

import torch.nn.functional as F
from torch import Tensor

from .conv import channels_last_conv
from .tracing import recording


def narrow_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """``conv2d(x, weight, bias, padding=dilation, dilation=dilation)``: project, then shift.

    The stock CPU kernel unfolds the wide input to get a dilated weight's gradient. Folding the
    narrow output instead is several times faster for the 18 channels of the offsets.

    Args:
        x: (B, C, H, W).
        weight: (C_out, C, 3, 3).
        bias: (C_out,).
    """
    if recording():  # not every runtime has fold
        return F.conv2d(x, weight, bias, padding=dilation, dilation=dilation)
    # Flipped: fold sends a tap's value away from the centre, where a convolution fetches it.
    projection = weight.flip(2, 3).permute(0, 2, 3, 1).reshape(-1, weight.shape[1], 1, 1)
    taps = channels_last_conv(x, projection).flatten(2)
    out = F.fold(taps, x.shape[2:], 3, dilation=dilation, padding=dilation)
    return out if bias is None else out + bias[:, None, None]
