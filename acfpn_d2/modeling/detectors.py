"""detectron2's detectors, with two ways to wrong detections closed."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN, RetinaNet
from detectron2.structures import Instances
from torch import Tensor, nn

from ..errors import InputError

Inputs = list[dict[str, Any]]


class _Guarded(nn.Module):
    """Guards on a detector's inference.

    Images of different padded sizes are never batched. GroupNorm, the global mean and the gates
    all see the padding, so a larger neighbour would change an image's detections.

    Weights that a trained detector's checkpoint left random, as it does for another class count,
    must be trained before they predict. detectron2's checkpointer only logs them.
    """

    backbone: Backbone
    _misfit: str | None = None

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        given = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        if "backbone.settings" in given and any(
            k.startswith(("roi_heads.", "head.")) for k in given
        ):
            own = self.state_dict()
            misfits = [
                f"has no {name} of this model's shape"
                for name, _ in self.named_parameters()
                if prefix + name not in state
            ]
            misfits += [
                f"has {key}, which this model lacks"
                for key in given
                if key.startswith("backbone.") and key.endswith(".weight") and key not in own
            ]
            self._misfit = next(iter(misfits), None)
        super()._load_from_state_dict(state, prefix, *args)

    def _safe_batches(self, inputs: Inputs) -> list[slice]:
        if self._misfit:
            raise InputError(
                f"The checkpoint {self._misfit}. Use its run's config.yaml, or the same backbone, "
                "heads and NUM_CLASSES."
            )
        if len(inputs) == 1 or len(set(map(self._padded_size, inputs))) == 1:
            return [slice(None)]
        return [slice(i, i + 1) for i in range(len(inputs))]

    def _padded_size(self, one: dict[str, Any]) -> tuple[int, ...]:
        unit = max(self.backbone.size_divisibility, 1)
        return tuple(-(-side // unit) * unit for side in one["image"].shape[-2:])


@META_ARCH_REGISTRY.register()
class ACFPNRCNN(GeneralizedRCNN, _Guarded):
    """``GeneralizedRCNN``, with the same arguments and parameters, and guarded inference."""

    def forward(self, batched_inputs: Inputs) -> Any:
        if self.training:
            self._misfit = None
        return super().forward(batched_inputs)

    def inference(
        self,
        batched_inputs: Inputs,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        results = []
        for some in self._safe_batches(batched_inputs):
            given = detected_instances and detected_instances[some]
            results += super().inference(batched_inputs[some], given, do_postprocess)
        return results


@META_ARCH_REGISTRY.register()
class ACFPNRetinaNet(RetinaNet, _Guarded):
    """``RetinaNet``, with the same arguments and parameters, and guarded inference."""

    def forward(self, batched_inputs: Inputs) -> Any:
        if self.training:
            self._misfit = None
            return super().forward(batched_inputs)
        results = []
        for some in self._safe_batches(batched_inputs):
            results += super().forward(batched_inputs[some])
        return results


def is_a(cfg: CfgNode, detector: type) -> bool:
    """Whether the config's meta-architecture is ``detector`` or a subclass of it."""
    name = cfg.MODEL.META_ARCHITECTURE
    if name not in META_ARCH_REGISTRY:
        raise InputError(f"MODEL.META_ARCHITECTURE is {name!r}, which nothing has registered.")
    built = META_ARCH_REGISTRY.get(name)
    return isinstance(built, type) and issubclass(built, detector)


def head_key(cfg: CfgNode, name: str) -> str:
    """The full key of ``NUM_CLASSES`` or ``SCORE_THRESH_TEST``. RetinaNet has its own."""
    return f"MODEL.{'RETINANET' if is_a(cfg, RetinaNet) else 'ROI_HEADS'}.{name}"
