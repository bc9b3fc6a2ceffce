"""detectron2's detectors, faster, and with two ways to wrong detections closed."""

from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, cast

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN, RetinaNet
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from ..errors import InputError
from .checks import require_registered
from .fast import speed_up
from .fast.matching import is_crowded, match
from .fit import Fit
from .precision import PRECISIONS, keep_results_precise, reduced_dtype

Inputs = list[dict[str, Any]]


class _Detector(nn.Module):
    """What both detectors add: the fast layers, the precision, and two guards on inference.

    Images of different padded sizes are never batched. GroupNorm, the global mean and the gates
    all see the padding, so a larger neighbour would change an image's detections.

    Weights that a trained detector's checkpoint left random, as it does for another class count,
    must be trained before they predict. detectron2's checkpointer only logs them.

    Args:
        precision, compile_backbone, speed_ups: ``MODEL.PRECISION``, ``COMPILE`` and ``SPEED_UPS``.
    """

    backbone: Backbone
    device: torch.device
    _misfit = ""

    @configurable
    def __init__(
        self,
        *,
        precision: str = "float32",
        compile_backbone: bool = False,
        speed_ups: str = "auto",
        **parts: Any,
    ) -> None:
        super().__init__(**parts)
        if precision not in PRECISIONS:
            raise InputError(f"MODEL.PRECISION is {precision!r}, but must be one of {PRECISIONS}.")
        self.precision, self.compile_backbone = precision, compile_backbone
        keep_results_precise(self)
        speed_up(self, speed_ups)
        if compile_backbone:
            # The layouts are chosen already. The compiler's choice would tie training to one size.
            self.backbone.compile(fullgraph=True, options={"layout_optimization": False})

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            **cast(Any, super()).from_config(cfg),
            "precision": cfg.MODEL.get("PRECISION", "float32"),
            "compile_backbone": cfg.MODEL.get("COMPILE", False),
            "speed_ups": cfg.MODEL.get("SPEED_UPS", "auto"),
        }

    def preprocess_image(self, batched_inputs: Inputs) -> ImageList:
        images = cast(Any, super()).preprocess_image(batched_inputs)
        if self.compile_backbone:  # one graph for all sizes, even if the first image is square
            torch._dynamo.maybe_mark_dynamic(images.tensor, [2, 3])
        return images

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = reduced_dtype(self.precision, self.device)
        # Training in fp16 needs a loss scale, so there it is left to the trainer's own autocast.
        if dtype is None or (dtype == torch.float16 and self.training):
            return nullcontext()
        return torch.autocast(self.device.type, dtype)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        has_heads = any(key.startswith(("roi_heads.", "head.")) for key in given)
        if has_heads and "backbone.settings" in given:
            # A head that the config switches off changes no other result.
            fit = Fit.of(self.state_dict(), given).where(unused=r"backbone\.")
            self._misfit = fit.faults()
        super()._load_from_state_dict(state, prefix, *args)

    def _safe_batches(self, inputs: Inputs) -> list[slice]:
        if self._misfit:
            raise InputError(
                f"The checkpoint doesn't fit the model:\n{self._misfit}\n"
                "Use its run's config.yaml, or the same backbone, heads and NUM_CLASSES."
            )
        if len(inputs) == 1 or len(set(map(self._padded_size, inputs))) == 1:
            return [slice(None)]
        return [slice(i, i + 1) for i in range(len(inputs))]

    def _padded_size(self, one: dict[str, Any]) -> tuple[int, ...]:
        unit = max(self.backbone.size_divisibility, 1)
        return tuple(-(-side // unit) * unit for side in one["image"].shape[-2:])


@META_ARCH_REGISTRY.register()
class ACFPNRCNN(_Detector, GeneralizedRCNN):
    """``GeneralizedRCNN``, with the same arguments and parameters."""

    def forward(self, batched_inputs: Inputs) -> Any:
        if self.training:
            self._misfit = ""
        with self._autocast():
            return super().forward(batched_inputs)

    def inference(
        self,
        batched_inputs: Inputs,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        results = []
        with self._autocast():
            for some in self._safe_batches(batched_inputs):
                given = detected_instances and detected_instances[some]
                results += super().inference(batched_inputs[some], given, do_postprocess)
        return results


@META_ARCH_REGISTRY.register()
class ACFPNRetinaNet(_Detector, RetinaNet):
    """``RetinaNet``, with the same arguments and parameters."""

    def forward(self, batched_inputs: Inputs) -> Any:
        with self._autocast():
            if self.training:
                self._misfit = ""
                return super().forward(batched_inputs)
            results = []
            for some in self._safe_batches(batched_inputs):
                results += super().forward(batched_inputs[some])
            return results

    @torch.no_grad()
    def label_anchors(self, anchors: list[Boxes], truths: list[Instances]) -> tuple[Any, Any]:
        if not is_crowded(anchors, truths):
            return super().label_anchors(anchors, truths)
        model: Any = self
        every, classes, targets = Boxes.cat(anchors), [], []
        for truth in truths:
            matches, labels = match(model.anchor_matcher, truth.gt_boxes, every)
            found = truth.gt_classes[matches] if len(truth) else matches
            classes.append(torch.where(labels == 0, model.num_classes, found.where(labels > 0, -1)))
            targets.append(truth.gt_boxes.tensor[matches] if len(truth) else 0 * every.tensor)
        return classes, targets


def is_a(cfg: CfgNode, *detectors: type) -> bool:
    """Whether the config's meta-architecture is one of ``detectors``, or a subclass."""
    require_registered(cfg, ["MODEL.META_ARCHITECTURE"])
    built = META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)
    return isinstance(built, type) and issubclass(built, detectors)


def head_key(cfg: CfgNode, name: str) -> str:
    """The full key of ``NUM_CLASSES`` or ``SCORE_THRESH_TEST``. RetinaNet has its own."""
    return f"MODEL.{'RETINANET' if is_a(cfg, RetinaNet) else 'ROI_HEADS'}.{name}"


def head_setting(cfg: CfgNode, name: str) -> Any:
    return attrgetter(head_key(cfg, name))(cfg)


def set_threshold(model: nn.Module, threshold: Any) -> None:
    """Change a built detector's ``SCORE_THRESH_TEST``."""
    for module in model.modules():
        if hasattr(module, "test_score_thresh"):
            module.test_score_thresh = threshold
