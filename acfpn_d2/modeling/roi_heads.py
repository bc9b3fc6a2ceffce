"""Cascade R-CNN's heads, with a limit on the regions that masks and keypoints train on."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import CascadeROIHeads, select_foreground_proposals
from detectron2.structures import Instances
from torch import Tensor


@ROI_HEADS_REGISTRY.register()
class LeanCascadeROIHeads(CascadeROIHeads):
    """``CascadeROIHeads``, with the same arguments, parameters and predictions.

    A region costs the mask head far more than it costs the box heads, and an object's regions
    all teach the same mask.

    Args:
        masks_per_image: ``MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE``, for keypoints too. 0: all.
    """

    @configurable
    def __init__(self, *, masks_per_image: int = 0, **parts: Any) -> None:
        super().__init__(**parts)
        self.masks_per_image = masks_per_image

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Any) -> dict[str, Any]:
        limit = cfg.MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE
        return {**super().from_config(cfg, input_shape), "masks_per_image": limit}

    def _forward_mask(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        return super()._forward_mask(features, self._some(instances) if self.mask_on else instances)

    def _forward_keypoint(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        some = self._some(instances) if self.keypoint_on else instances
        return super()._forward_keypoint(features, some)

    def _some(self, instances: list[Instances]) -> list[Instances]:
        if not (self.training and self.masks_per_image > 0):
            return instances
        foreground, _ = select_foreground_proposals(instances, self.num_classes)
        return [one[: self.masks_per_image] for one in foreground]  # they are shuffled
