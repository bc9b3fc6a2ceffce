"""The one feature pyramid, which AC-FPN, PANet, DetNet and RetinaNet all compose."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import Backbone
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from .methods import NONE, Methods
from .settings import check_settings, decode_settings, encode_settings

FUSE_TYPES = ("sum", "avg")


class _SubsampledTop(nn.Module):
    """detectron2's ``LastLevelMaxPool`` on ``_subsample``."""

    num_levels, in_feature = 1, None

    def forward(self, x: Tensor) -> list[Tensor]:
        return [_subsample(x, 2)]


_SUBSAMPLED_TOP = _SubsampledTop()  # stateless, so every pyramid can share it


class Pyramid(Backbone):
    """detectron2's FPN, under the same parameter names, for networks with dilated stages too.

    A dilated stage has the stride of the one before. It joins the top-down path as it is, and is
    subsampled before its output convolution, so the outputs' strides always double.

    Args:
        bottom_up: the network that gives C2..C5.
        in_features: the names of its outputs to use, finest first. By default, all of them.
        out_channels: the width of every level.
        norm, fuse_type: as in detectron2's FPN.
        path: maps the list of levels, finest first, to a new one, as PANet's bottom-up path does.
        top_block: adds coarser levels, as in detectron2's FPN. It reads the last level, unless its
            ``in_feature`` is the last of ``in_features``. By default, one subsampled level.
        settings: names and values that the weights depend on. They are saved with the weights,
            and weights saved under other values are refused.

    Attributes:
        head_methods: those of the heads that read the levels. Unless these work channels-last, the
            levels get the stock layout.
    """

    settings: Tensor
    head_methods: Methods = NONE

    def __init__(
        self,
        bottom_up: Backbone,
        in_features: Sequence[str] | None = None,
        out_channels: int = 256,
        *,
        norm: str = "",
        fuse_type: str = "sum",
        path: nn.Module | None = None,
        top_block: Any = _SUBSAMPLED_TOP,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if fuse_type not in FUSE_TYPES:
            raise ValueError(f"fuse_type is {fuse_type!r}, not one of {FUSE_TYPES}")
        shapes = _stages(bottom_up, in_features)
        if top_block and top_block.in_feature in set(bottom_up.output_shape()) - {[*shapes][-1]}:
            raise ValueError(f"top_block reads {top_block.in_feature}, which is not the last stage")

        def conv(in_channels: int, size: int) -> Conv2d:
            layer_norm = get_norm(norm, out_channels)
            layer = Conv2d(
                in_channels, out_channels, size, padding=size // 2, bias=not norm, norm=layer_norm
            )
            c2_xavier_fill(layer)
            return layer

        self.in_features = tuple(shapes)
        self.in_strides = tuple(int(shape.stride) for shape in shapes.values())
        first = self.in_strides[0].bit_length() - 1
        self.levels = tuple(range(first, first + len(shapes)))
        for level, shape in zip(self.levels, shapes.values(), strict=True):
            self.add_module(f"fpn_lateral{level}", conv(shape.channels, 1))
            self.add_module(f"fpn_output{level}", conv(out_channels, 3))
        self.bottom_up = bottom_up
        self.path = path
        self.top_block = top_block
        self.out_channels = out_channels
        self.fuse_type = fuse_type
        self._out_features = [
            f"p{first + i}" for i in range(len(shapes) + (top_block.num_levels if top_block else 0))
        ]
        self.register_buffer("settings", encode_settings(settings or {}))

    @property
    def size_divisibility(self) -> int:
        return min(2 ** self.levels[-1], 2 * self.in_strides[-1])

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {
            name: ShapeSpec(channels=self.out_channels, stride=2**level)
            for level, name in enumerate(self._out_features, self.levels[0])
        }

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Images (B, 3, H, W) to ``{"p2": ..., "p6": ...}``, finest first."""
        features = self.bottom_up(images)
        outputs: list[Tensor] = []
        merged, stride_above = None, 0
        stages = zip(self.levels, self.in_features, self.in_strides, strict=True)
        for level, name, stride in reversed(list(stages)):
            lateral = getattr(self, f"fpn_lateral{level}")(features[name])
            if merged is None:
                merged = self._start(lateral, features[name])
            else:
                merged = self._merge(lateral, merged, same_size=stride == stride_above)
            stride_above = stride
            output_conv = getattr(self, f"fpn_output{level}")
            outputs.insert(0, output_conv(_subsample(merged, 2**level // stride)))
        if self.path is not None:
            outputs = self.path(outputs)
        if self.top_block is not None:
            top = outputs[-1]
            if self.top_block.in_feature == self.in_features[-1]:
                step = 2 ** self.levels[-1] // self.in_strides[-1]
                top = _subsample(features[self.in_features[-1]], step)
            outputs += self.top_block(top)
        if not self.head_methods.use("channels_last_rest", images):
            outputs = [level.contiguous() for level in outputs]
        return dict(zip(self._out_features, outputs, strict=True))

    def _start(self, lateral: Tensor, stage: Tensor) -> Tensor:
        """Where the top-down path starts, from the last stage and its lateral."""
        return lateral

    def _merge(self, lateral: Tensor, above: Tensor, same_size: bool) -> Tensor:
        if not same_size:
            above = F.interpolate(above, size=lateral.shape[2:], mode="nearest")
        lateral += above
        return lateral.div_(2) if self.fuse_type == "avg" else lateral

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if prefix + "settings" in state:
            trained = decode_settings(state[prefix + "settings"])
            check_settings(trained, decode_settings(self.settings))
        state[prefix + "settings"] = self.settings
        super()._load_from_state_dict(state, prefix, *args)


def _stages(bottom_up: Backbone, names: Sequence[str] | None) -> dict[str, ShapeSpec]:
    offered = bottom_up.output_shape()
    names = list(offered if names is None else names)
    if not names or not set(names) <= set(offered):
        raise ValueError(f"in_features is {names}, but the network gives {list(offered)}")
    strides = [int(offered[name].stride) for name in names]
    if strides[0].bit_count() != 1 or any(b not in (a, 2 * a) for a, b in pairwise(strides)):
        raise ValueError(
            f"{names} have strides {strides}; each must be a power of two, and stay or double"
        )
    return {name: offered[name] for name in names}


def _subsample(x: Tensor, step: int) -> Tensor:
    """``x[..., ::step, ::step]``. A slice or a pool would compile anew for odd and even sizes."""
    if step == 1:
        return x
    rows, columns = (torch.arange(0, size, step, device=x.device) for size in x.shape[2:])
    return x.permute(0, 2, 3, 1).index_select(1, rows).index_select(2, columns).permute(0, 3, 1, 2)
