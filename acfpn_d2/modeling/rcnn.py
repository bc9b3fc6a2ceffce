"""detectron2's R-CNN, with results that don't depend on the rest of the batch."""

from typing import Any

from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import Instances


@META_ARCH_REGISTRY.register()
class ACFPNRCNN(GeneralizedRCNN):
    """``GeneralizedRCNN``, but inference never batches images of different padded sizes.

    GroupNorm, the global mean and the gates all see a batch's padding, so a larger neighbour would
    change an image's detections.
    """

    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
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
