"""AC-FPN: a feature pyramid whose top level also gets context (arXiv 2005.11475)."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling import Backbone
from torch import Tensor

from ..limits import check_input_size
from ..ops import recording
from .am import AttentionGuidedModule
from .cem import ContextExtractionModule
from .pyramid import Pyramid


class ACFPN(Pyramid):
    """A ``Pyramid`` plus ``am(cem(C5), C5)`` at the top. ``ACFPN(network)`` is the paper's.

    Args:
        cem: maps C5 to the context, ``out_channels`` wide.
        am: maps the context and C5 to the refined context.
        ramp_steps: after a plain FPN's weights are loaded, the number of training steps over which
            the context branch goes from silent to full strength.

    The other arguments are ``Pyramid``'s.
    """

    context_gain: Tensor

    def __init__(
        self,
        bottom_up: Backbone,
        in_features: Sequence[str] | None = None,
        out_channels: int = 256,
        cem: Any = None,
        am: Any = None,
        *,
        ramp_steps: int = 1000,
        **options: Any,
    ) -> None:
        super().__init__(bottom_up, in_features, out_channels, **options)
        c5_channels = bottom_up.output_shape()[self.in_features[-1]].channels
        self.cem = ContextExtractionModule(c5_channels, out_channels) if cem is None else cem
        self.am = AttentionGuidedModule(out_channels, c5_channels) if am is None else am
        self.ramp_steps = max(ramp_steps, 1)
        self.register_buffer("context_gain", torch.ones(()))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if not recording():  # with room for the padding
            check_input_size(*(side - self.size_divisibility for side in images.shape[2:]))
        return super().forward(images)

    def _start(self, lateral: Tensor, c5: Tensor) -> Tensor:
        # The ramp lives here, not in a hook, so that it works under any trainer.
        if self.training and torch.is_grad_enabled():
            self.context_gain = (self.context_gain + 1 / self.ramp_steps).clamp(max=1)
        context = self.am(self.cem(c5), c5) * self.context_gain
        # CUDA's autocast runs GroupNorm in fp32, which would widen every level below.
        return lateral + context.to(lateral.dtype)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        def has(start: str) -> bool:
            return any(key.startswith(prefix + start) for key in state)

        # A trained FPN must not get noise from an untrained context branch.
        plain_fpn = has("fpn_") and not has("cem.")
        state.setdefault(prefix + "context_gain", torch.tensor(0.0 if plain_fpn else 1.0))
        super()._load_from_state_dict(state, prefix, *args)
