"""detectron2's R-CNN, with two ways to wrong detections closed."""

from typing import Any

from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import Instances
from torch import Tensor

from ..errors import InputError


@META_ARCH_REGISTRY.register()
class ACFPNRCNN(GeneralizedRCNN):
    """``GeneralizedRCNN``, with the same parameters, and with guards on inference.

    Images of different padded sizes are never batched. GroupNorm, the global mean and the gates
    all see the padding, so a larger neighbour would change an image's detections.

    Weights that a trained AC-FPN's checkpoint left random, as it does for another class count, must
    be trained before they predict. detectron2's checkpointer only logs them.
    """

    _left_random: str | None = None

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        has_heads = any(key.startswith(prefix + "roi_heads.") for key in state)
        if has_heads and prefix + "backbone.settings" in state:
            names = (name for name, _ in self.named_parameters())
            self._left_random = next((name for name in names if prefix + name not in state), None)
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if self.training:
            self._left_random = None
        return super().forward(batched_inputs)

    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        if self._left_random:
            raise InputError(
                f"The checkpoint has no {self._left_random} of this model's shape. Use its run's "
                "config.yaml, or the same heads and MODEL.ROI_HEADS.NUM_CLASSES."
            )
        infer = super().inference
        if len(batched_inputs) == 1 or len(set(map(self._padded_size, batched_inputs))) == 1:
            return infer(batched_inputs, detected_instances, do_postprocess)
        return [
            infer([one], detected_instances and [detected_instances[i]], do_postprocess)[0]
            for i, one in enumerate(batched_inputs)
        ]

    def _padded_size(self, one: dict[str, Any]) -> tuple[int, ...]:
        unit = max(self.backbone.size_divisibility, 1)
        return tuple(-(-side // unit) * unit for side in one["image"].shape[-2:])
