"""The ways in which this package is faster than stock layers, and where each is used.

None changes a result beyond rounding. All were measured on the CPU. Other devices get only those
that their libraries' source or docs show to win.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import InputError

METHODS = (
    "channels_last",  # the backbone's convolutions
    "channels_last_rest",  # the context block, the heads, and whatever GroupNorm reads
    "folded_norm",
    "depthwise_gradient",
    "split_concat",
    "narrow_conv",
    "sampled_table",
    "repeated_paths",
    "blocked_gate",
    "blocked_match",
    "sparse_rpn",
    "sparse_roi_align",
    "fused_sgd",
)


@dataclass(frozen=True)
class Methods:
    """``MODEL.SPEED_UPS``: the device's own choice or nothing, and the exceptions to that."""

    auto: bool
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Methods":
        base, *switches = (part.strip() for part in text.split(","))
        added = tuple(name for name in METHODS if f"+{name}" in switches)
        removed = tuple(name for name in METHODS if f"-{name}" in switches and name not in added)
        if base not in ("auto", "none") or len(added + removed) < len(switches):
            raise InputError(
                f"MODEL.SPEED_UPS is {text!r}, but must be auto or none, and may go on like "
                f"auto,-{METHODS[2]},+{METHODS[3]}. The methods are {', '.join(METHODS)}."
            )
        return cls(base == "auto", added, removed)

    def use(self, method: str, x: Tensor) -> bool:
        """Whether to use ``method`` on ``x``. Asked in each call, as a model may change devices."""
        if method in self.added:
            return True
        if method in self.removed or not self.auto:
            return False
        if x.is_cpu:
            return True
        if method == "channels_last":  # it needs tensor cores, which 16 bits are sure to use
            return x.is_cuda and torch.is_autocast_enabled("cuda")
        # torchvision's deformable kernel uses no tensor cores; the whole matrices may not fit.
        return method in ("sampled_table", "blocked_gate", "blocked_match")


AUTO, NONE = Methods(auto=True), Methods(auto=False)


class Switched(nn.Module):
    """A module that has a plain way and a fast one. ``speed_up`` sets its attributes."""

    methods = AUTO
    layout = "channels_last_rest"  # the method that decides this module's layout

    def in_layout(self, x: Tensor) -> Tensor:
        fast = self.methods.use(self.layout, x)
        return x.contiguous(memory_format=torch.channels_last) if fast else x
