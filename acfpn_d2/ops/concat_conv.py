"""A 1x1 convolution over a concatenation that is never made."""

from collections.abc import Sequence

from torch import Tensor

from .conv import channels_last_conv


def concat_conv1x1(parts: Sequence[Tensor], weight: Tensor) -> Tensor:
    """``conv2d(cat(parts, dim=1), weight)``, as a sum of one convolution for each part.

    Args:
        parts: maps (B, C_i, H, W). Any but the first may be (B, C_i, 1, 1), and is broadcast.
        weight: (C_out, sum of C_i, 1, 1).
    """
    shares = weight.split([int(part.shape[1]) for part in parts], dim=1)
    total = channels_last_conv(parts[0], shares[0])
    for part, share in zip(parts[1:], shares[1:], strict=True):
        total += channels_last_conv(part, share)
    return total
