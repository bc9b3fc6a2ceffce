"""AM, the attention-guided module.

Shape letters: B images, C channels, H x W positions.
"""

from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from ..ops import attention_gate
from .methods import Switched


class AttentionGate(Switched):
    """How strongly a map's positions attend to each one: (B, C, H, W) to (B, 1, H, W) in 0..1."""

    def __init__(self, in_channels: int, channels: int, pooling: str) -> None:
        super().__init__()
        self.pooling = pooling
        self.query = nn.Conv2d(in_channels, channels, 1)
        self.key = nn.Conv2d(in_channels, channels, 1)
        for conv in (self.query, self.key):
            # Small: unit-variance queries and keys would saturate most of the sigmoids.
            nn.init.normal_(conv.weight, std=0.01)
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        x, blocked = self.in_layout(x), self.methods.use("blocked_gate", x)
        return attention_gate(self.query(x), self.key(x), self.pooling, blocked)


class AttentionGuidedModule(nn.Module):
    """Context attention (CxAM) and content attention (CnAM) over CEM's output.

    With both off it has no parameters and returns the context as it is.

    Args:
        channels: the width of the context F.
        c5_channels: the width of C5.
        cxam, cnam: use the gate that reads F; the gate that reads C5.
        cxam_channels, cnam_channels: the width of each gate's queries and keys.
        pooling: "avg" or "max", over the queries.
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
    ) -> None:
        super().__init__()
        self.cxam = AttentionGate(channels, cxam_channels, pooling) if cxam else None
        self.cnam = AttentionGate(c5_channels, cnam_channels, pooling) if cnam else None
        self.value = nn.Conv2d(channels, channels, 1) if cxam or cnam else None
        if self.value is not None:
            c2_xavier_fill(self.value)

    def forward(self, context: Tensor, c5: Tensor) -> Tensor:
        """Both gates weigh one value map. context (B, C, H, W), c5 (B, C5, H, W)."""
        return self.weigh(context, [*self.gates(context, c5).values()])

    def gates(self, context: Tensor, c5: Tensor) -> dict[str, Tensor]:
        """Those that are on, each (B, 1, H, W)."""
        sources = (("cxam", self.cxam, context), ("cnam", self.cnam, c5))
        return {name: gate(source) for name, gate, source in sources if gate is not None}

    def weigh(self, context: Tensor, gates: list[Tensor]) -> Tensor:
        if self.value is None:
            return context
        return (context + self.value(context) * sum(gates)).to(context.dtype)
