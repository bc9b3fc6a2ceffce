"""AC-FPN: a feature pyramid whose top level also gets context (arXiv 2005.11475)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import Backbone
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from .settings import check_settings, decode_settings, encode_settings

FUSE_TYPES = ("sum", "avg")


class ACFPN(Backbone):
    """detectron2's FPN, under the same parameter names, plus ``am(cem(C5), C5)`` at the top.

    A dilated stage has the stride of the one before. It joins the top-down path as it is, and is
    subsampled before its output convolution, so the outputs' strides always double.

    Args:
        bottom_up: the network that gives C2..C5.
        in_features: the names of its outputs to use, finest first.
        out_channels: the width of every level.
        cem: maps C5 to the context, ``out_channels`` wide.
        am: maps the context and C5 to the refined context.
        norm, fuse_type: as in detectron2's FPN.
        ramp_steps: after a plain FPN's weights are loaded, the number of training steps over which
            the context branch goes from silent to full strength.
        settings: names and values that the weights depend on. They are saved with the weights,
            and weights saved under other values are refused.
    """

    context_gain: Tensor
    settings: Tensor

    def __init__(
        self,
        bottom_up: Backbone,
        in_features: Sequence[str],
        out_channels: int,
        cem: nn.Module,
        am: nn.Module,
        *,
        norm: str = "",
        fuse_type: str = "sum",
        ramp_steps: int = 1000,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if fuse_type not in FUSE_TYPES:
            raise ValueError(f"fuse_type is {fuse_type!r}, not one of {FUSE_TYPES}")
        shapes = [bottom_up.output_shape()[name] for name in in_features]
        strides = [shape.stride for shape in shapes]
        if any(b not in (a, 2 * a) for a, b in pairwise(strides)):
            raise ValueError(f"in_features have strides {strides}; each must stay or double")

        def conv(in_channels: int, size: int) -> Conv2d:
            layer_norm = get_norm(norm, out_channels)
            layer = Conv2d(
                in_channels, out_channels, size, padding=size // 2, bias=not norm, norm=layer_norm
            )
            c2_xavier_fill(layer)
            return layer

        first = strides[0].bit_length() - 1
        self.levels = range(first, first + len(shapes))
        for level, shape in zip(self.levels, shapes, strict=True):
            self.add_module(f"fpn_lateral{level}", conv(shape.channels, 1))
            self.add_module(f"fpn_output{level}", conv(out_channels, 3))
        self.bottom_up = bottom_up
        self.cem = cem
        self.am = am
        self.in_features = tuple(in_features)
        self.in_strides = tuple(strides)
        self.out_channels = out_channels
        self.fuse_type = fuse_type
        self.ramp_steps = max(ramp_steps, 1)
        self.register_buffer("context_gain", torch.ones(()))
        self.register_buffer("settings", encode_settings(settings or {}))

    @property
    def size_divisibility(self) -> int:
        return 2 ** self.levels[-1]

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {
            f"p{level}": ShapeSpec(channels=self.out_channels, stride=2**level)
            for level in (*self.levels, self.levels[-1] + 1)
        }

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Images (B, 3, H, W) to ``{"p2": ..., "p6": ...}``, finest first."""
        features = self.bottom_up(images)
        outputs: list[Tensor] = []
        merged = None
        stages = zip(self.levels, self.in_features, self.in_strides, strict=True)
        for level, name, stride in reversed(list(stages)):
            lateral = getattr(self, f"fpn_lateral{level}")(features[name])
            if merged is None:
                # CUDA's autocast runs GroupNorm in fp32, which would widen every level below.
                merged = lateral + self._context(features[name]).to(lateral.dtype)
            else:
                merged = self._merge(lateral, merged)
            output_conv = getattr(self, f"fpn_output{level}")
            outputs.insert(0, output_conv(_subsample(merged, 2**level // stride)))
        outputs.append(_subsample(outputs[-1], 2))
        return dict(zip(self.output_shape(), outputs, strict=True))

    def _context(self, c5: Tensor) -> Tensor:
        # The ramp lives here, not in a hook, so that it works under any trainer.
        if self.training and torch.is_grad_enabled():
            self.context_gain = (self.context_gain + 1 / self.ramp_steps).clamp(max=1)
        c5 = c5.contiguous(memory_format=torch.channels_last)  # one copy serves CEM and AM
        return self.am(self.cem(c5), c5) * self.context_gain

    def _merge(self, lateral: Tensor, above: Tensor) -> Tensor:
        if above.shape[2:] != lateral.shape[2:]:
            above = F.interpolate(above, size=lateral.shape[2:], mode="nearest")
        return (lateral + above) / 2 if self.fuse_type == "avg" else lateral + above

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        def has(start: str) -> bool:
            return any(key.startswith(prefix + start) for key in state)

        if prefix + "settings" in state:
            trained = decode_settings(state[prefix + "settings"])
            check_settings(trained, decode_settings(self.settings))
        state[prefix + "settings"] = self.settings
        # A trained FPN must not get noise from an untrained context branch.
        plain_fpn = has("fpn_") and not has("cem.")
        state.setdefault(prefix + "context_gain", torch.tensor(0.0 if plain_fpn else 1.0))
        super()._load_from_state_dict(state, prefix, *args)


def _subsample(x: Tensor, step: int) -> Tensor:
    return x if step == 1 else F.max_pool2d(x, kernel_size=1, stride=step)
