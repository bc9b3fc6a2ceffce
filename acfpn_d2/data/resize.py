"""The size at which a model sees an image, in evaluation, prediction and an exported graph."""

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms
from torch import Tensor

from ..limits import check_input_size


class InferenceResize(transforms.Augmentation):
    """detectron2's ``ResizeShortestEdge`` at the test size, on tensors so that it can be traced."""

    def __init__(self, cfg: CfgNode) -> None:
        self.short, self.long = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST

    def size(self, own: Tensor) -> Tensor:
        """An image's height and width to the model's. No side shrinks to nothing."""
        if not self.short:
            return own
        short, long = (torch.tensor(side, dtype=torch.float64) for side in (self.short, self.long))
        sides = own.double()
        sides = torch.where(own == own.min(), short, sides * (short / sides.min()))
        sides = sides * torch.minimum(long / sides.max(), torch.ones_like(long))
        return torch.maximum((sides + 0.5).long(), torch.ones_like(own))

    def get_transform(self, image: np.ndarray) -> transforms.Transform:
        own = image.shape[:2]
        size = self.size(torch.tensor(own)).tolist()
        check_input_size(*size)
        return transforms.ResizeTransform(*own, *size)
