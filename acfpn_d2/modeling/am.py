"""AM, the attention-guided module.

Shape letters: B images, C channels, H x W positions.
"""

import torch
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from ..ops import attention_gate
from .methods import Switched

AFFINITIES = ("product", "cosine")
COSINE_SCALE = 6  # where a sigmoid has all but ended
LEAST_LENGTH = 0.01  # so that a blank map's keys, which are rounding errors, stay near zero


class AttentionGate(Switched):
    """How strongly a map's positions attend to each one: (B, C, H, W) to (B, 1, H, W) in 0..1."""

    def __init__(self, in_channels: int, channels: int, pooling: str, affinity: str) -> None:
        super().__init__()
        if affinity not in AFFINITIES:
            raise ValueError(f"affinity is {affinity!r}, not one of {AFFINITIES}")
        self.pooling, self.affinity = pooling, affinity
        self.query = nn.Conv2d(in_channels, channels, 1)
        self.key = nn.Conv2d(in_channels, channels, 1)
        for conv in (self.query, self.key):
            # Small: unit-variance queries and keys would saturate most of the sigmoids.
            nn.init.normal_(conv.weight, std=0.01)
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        x, blocked = self.in_layout(x), self.methods.use("blocked_gate", x)
        query, key = self.query(x), self.key(x)
        if self.affinity == "cosine":
            # The mean key would move all positions at once, until the gate is shut or wide open.
            query, key = COSINE_SCALE * _unit(query), _unit(key - key.mean((2, 3), keepdim=True))
        return attention_gate(query, key, self.pooling, blocked)


def _unit(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # the squares overflow fp16
    # Not rsqrt, which OpenVINO 2026 fuses into the sum wrongly.
    return (wide / (wide.square().sum(1, keepdim=True) + LEAST_LENGTH**2).sqrt()).to(x.dtype)


class AttentionGuidedModule(nn.Module):
    """Context attention (CxAM) and content attention (CnAM) over CEM's output.

    With both off it has no parameters and returns the context times ``strength``.

    Args:
        channels: the width of the context F.
        c5_channels: the width of C5.
        cxam, cnam: use the gate that reads F; the gate that reads C5.
        cxam_channels, cnam_channels: the width of each gate's queries and keys.
        pooling: "avg" or "max", over the queries.
        affinity: "product", the paper's, or "cosine", of a query and a key less the mean key.
        strength: a factor on the result.
    """

    def __init__(
        self,
        channels: int,
        c5_channels: int,
        *,
        cxam: bool = True,
        cnam: bool = True,
        cxam_channels: int = 128,
        cnam_channels: int = 256,
        pooling: str = "avg",
        affinity: str = "product",
        strength: float = 1.0,
    ) -> None:
        super().__init__()
        self.strength = strength
        self.cxam = AttentionGate(channels, cxam_channels, pooling, affinity) if cxam else None
        self.cnam = AttentionGate(c5_channels, cnam_channels, pooling, affinity) if cnam else None
        self.value = nn.Conv2d(channels, channels, 1) if cxam or cnam else None
        if self.value is not None:
            c2_xavier_fill(self.value)
            if affinity == "product":  # such gates would close, to be rid of random values' noise
                nn.init.zeros_(self.value.weight)

    def forward(self, context: Tensor, c5: Tensor) -> Tensor:
        """Both gates weigh one value map. context (B, C, H, W), c5 (B, C5, H, W)."""
        refined = self.weigh(context, [*self.gates(context, c5).values()])
        return refined if self.strength == 1 else refined * self.strength

    def gates(self, context: Tensor, c5: Tensor) -> dict[str, Tensor]:
        """Those that are on, each (B, 1, H, W)."""
        sources = (("cxam", self.cxam, context), ("cnam", self.cnam, c5))
        return {name: gate(source) for name, gate, source in sources if gate is not None}

    def weigh(self, context: Tensor, gates: list[Tensor]) -> Tensor:
        if self.value is None:
            return context
        return (context + self.value(context) * sum(gates)).to(context.dtype)
