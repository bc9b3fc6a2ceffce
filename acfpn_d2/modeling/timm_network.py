"""Any of timm's networks as a pyramid's bottom-up network."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from ..config.values import hint
from ..errors import InputError
from .methods import Switched

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}
# How timm's transformers are told to take any size. Its other networks refuse these arguments.
_ANY_SIZE: tuple[dict[str, bool], ...] = (
    {"dynamic_img_size": True},
    {"strict_img_size": False},
    {},
)
_PROBE = (1, 3, 64, 96)


def uses_timm(cfg: CfgNode) -> bool:
    return cfg.MODEL.BACKBONE.NAME in ("build_timm_acfpn_backbone", "build_timm_fpn_backbone")


def import_timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise InputError("MODEL.TIMM.NAME needs timm. Install it: pip install timm") from None
    return timm


def create_network(name: str, **options: Any) -> Any:
    """timm's network with the four outputs that come closest to a ResNet's."""
    timm = import_timm()
    # Not timm's hf-hub: and local-dir: names. A checkpoint must open without them.
    if ":" in name or not timm.is_model(name):
        known = timm.list_pretrained() if "." in name else timm.list_models()
        raise InputError(f"MODEL.TIMM.NAME is {name!r}, which timm lacks.{hint(name, known)}")
    for any_size in _ANY_SIZE:
        arguments = {"features_only": True, **any_size}
        try:
            with torch.device("meta"):
                stages = timm.create_model(name, **arguments).feature_info
        except (TypeError, RuntimeError, AssertionError) as error:
            failure = error
        else:
            return timm.create_model(
                name, out_indices=_outputs(stages.info), **arguments, **options
            )
    raise InputError(f"MODEL.TIMM.NAME is {name!r}, which gives no feature maps: {failure}")


def _outputs(stages: list[dict[str, Any]]) -> list[int]:
    last_of = {stage["reduction"]: index for index, stage in enumerate(stages)}
    if len(last_of) == 1:  # a plain transformer: the end of each quarter
        return sorted({-(-len(stages) * quarter // 4) - 1 for quarter in (1, 2, 3, 4)})
    return [index for stride, index in last_of.items() if stride >= 4][:4]


class TimmNetwork(Backbone, Switched):
    """Gives ``res2`` to ``res5``, each normalised over its channels, as their scales vary widely.

    Maps of other strides, such as a plain transformer's, are resized. Batch norm keeps its
    statistics, as a detector's batches are too small to estimate them.

    Args:
        name: timm's name of the network. Its weights are random.
        stages: those to give.
        freeze_at: as for a ResNet. 2 freezes all that ``res2`` depends on, 3 ``res3``'s too.
    """

    layout = "channels_last"

    def __init__(self, name: str, stages: list[str], freeze_at: int = 0) -> None:
        super().__init__()
        self.network = create_network(name)
        widths = self.network.feature_info.channels()
        # A plain transformer takes only whole patches, which may be of 14 pixels.
        patch = max(self.network.feature_info.reduction())
        self._patch = patch if patch < 32 and 32 % patch else None
        self._channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
        # With fewer than four outputs, the first serves the finer stages too.
        self._sources = {stage: max(i + len(widths) - 4, 0) for i, stage in enumerate(STRIDES)}
        self._shapes = {
            stage: ShapeSpec(channels=widths[self._sources[stage]], stride=STRIDES[stage])
            for stage in stages
        }
        maps = self._probe(name)
        self._resized = {
            stage
            for stage in stages
            if self._patch
            or maps[stage].shape[2:] != tuple(side // STRIDES[stage] for side in _PROBE[2:])
        }
        self._freeze(maps, freeze_at)
        self.train()

    def _probe(self, name: str) -> dict[str, Tensor]:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                return self.eval()._maps(torch.zeros(_PROBE))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(
                f"MODEL.TIMM.NAME is {name!r}, which doesn't take images of any size: {error}"
            ) from None

    def _freeze(self, maps: dict[str, Tensor], freeze_at: int) -> None:
        """Those that no stage reads too: DDP would wait for their gradients."""
        used = set().union(*(_parameters_behind(maps[stage]) for stage in self._shapes))
        early = [x for stage, x in maps.items() if STRIDES[stage] <= 2**freeze_at]
        learning = used.difference(*map(_parameters_behind, early))
        for parameter in self.parameters():
            parameter.requires_grad_(id(parameter) in learning)

    def train(self, mode: bool = True) -> "TimmNetwork":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self._shapes

    def _maps(self, images: Tensor) -> dict[str, Tensor]:
        if patch := self._patch:
            size = [(side + patch - 1) // patch * patch for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        maps = self.network(images)
        if self._channels_last:
            maps = [x.permute(0, 3, 1, 2) for x in maps]
        return {stage: maps[source] for stage, source in self._sources.items()}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps, outputs = self._maps(self.in_layout(images)), {}
        for stage, shape in self._shapes.items():
            x = F.layer_norm(maps[stage].permute(0, 2, 3, 1), [shape.channels]).permute(0, 3, 1, 2)
            if stage in self._resized:
                size = [side // shape.stride for side in images.shape[2:]]
                x = F.interpolate(x, size, mode="bilinear")
            outputs[stage] = x
        return outputs


def _parameters_behind(x: Tensor) -> set[int]:
    """The ids of the parameters that ``x`` was computed from."""
    found, seen, waiting = set(), set(), [x.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.add(id(node.variable))
    return found
