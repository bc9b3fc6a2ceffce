"""The size at which a model sees an image, in evaluation, prediction and an exported graph."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms
from torch import Tensor

from ..limits import check_input_size
from .tiling import tile_side
from .window import scale_within

_FAR_MORE = 3  # times the training images' shrinking


def training_scale(cfg: CfgNode) -> float:
    """The factor by which the test size shrinks the largest training image. 1, if none is known."""
    given = cfg.INPUT
    largest = given.get("TRAINED_ON")
    return min(scale_within(largest, given.MIN_SIZE_TEST, given.MAX_SIZE_TEST), 1) if largest else 1


def unusual_shrinking(cfg: CfgNode, width: int, height: int) -> str | None:
    """A warning, for an image that is far larger than any that the model was trained on."""
    given = cfg.INPUT
    scale = scale_within((height, width), given.MIN_SIZE_TEST, given.MAX_SIZE_TEST)
    if tile_side(cfg) or scale * _FAR_MORE > training_scale(cfg):
        return None
    largest = given.get("TRAINED_ON")
    trained = f" The model was trained on up to {largest[1]}x{largest[0]}." if largest else ""
    side = round(given.MIN_SIZE_TEST / training_scale(cfg))
    return (
        f"An image of {width}x{height} is shrunk {1 / scale:.1f} times, so small objects may be "
        f"missed.{trained} To find them, give --tile {side}, or tile={side} in Python."
    )


def size_within(own: Tensor, short: Tensor, long: Tensor) -> Tensor:
    """An image's height and width to the model's, on tensors so that it can be traced."""
    sides = own.double()
    sides = torch.where(own == own.min(), short, sides * (short / sides.min()))
    sides = sides * torch.minimum(long / sides.max(), torch.ones_like(long))
    return torch.maximum((sides + 0.5).long(), torch.ones_like(own))  # no side shrinks to nothing


def resized_within(own: Sequence[int], short: int, long: int) -> transforms.Transform:
    limits = torch.tensor([short, long], dtype=torch.float64)
    size = size_within(torch.tensor(own), *limits).tolist() if short else own
    check_input_size(*size)
    return transforms.ResizeTransform(*own, *size)


class InferenceResize(transforms.Augmentation):
    """detectron2's ``ResizeShortestEdge`` at the test size."""

    def __init__(self, cfg: CfgNode) -> None:
        self.short, self.long = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST

    def get_transform(self, image: np.ndarray) -> transforms.Transform:
        return resized_within(image.shape[:2], self.short, self.long)
