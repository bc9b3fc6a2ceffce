"""A detector as a function of tensors, which traces to standard ONNX operators with no Loop."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import RetinaNet
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes, ImageList, Instances
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..data.resize import size_within
from ..inference.runtimes import RESIZED
from ..modeling.detectors import set_threshold
from ..modeling.fast.layers import FoldedConv2d
from ..modeling.growing_limits import growing_limits
from ..modeling.panet import AllLevelPooler

_INT64 = 7  # ONNX's code for that type
_MOST_FOR_TENSORRT = 3839  # of its TopK


class DetectorGraph(nn.Module):
    """An image (H, W, 3) in BGR uint8, a threshold and the size's limits, to detections.

    Args:
        for_tensorrt: the image comes resized, and no limit grows beyond what TensorRT can sort.

    Attributes:
        results, maps: the names of its outputs. The maps are for the comparison with torch.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, for_tensorrt: bool = False) -> None:
        super().__init__()
        self.model: Any = copy.deepcopy(model)
        for module in list(self.model.modules()):
            module.__class__ = _TRACEABLE.get(type(module), type(module))
            _fold_norm(module)
        self.rgb = cfg.INPUT.FORMAT == "RGB"
        self.limits = cfg.TEST.FIXED_LIMITS, _MOST_FOR_TENSORRT if for_tensorrt else None
        self.resizes = bool(cfg.INPUT.MIN_SIZE_TEST) and not for_tensorrt
        self.results = ["boxes", "scores", "classes"] + ["masks"] * cfg.MODEL.MASK_ON
        self.results += ["keypoints", "keypoint_heatmaps"] * cfg.MODEL.KEYPOINT_ON
        self.maps = [*cast(Any, model).backbone.output_shape()] + [RESIZED] * self.resizes

    def forward(self, image: Tensor, threshold: Tensor, *limits: Tensor) -> tuple[Tensor, ...]:
        model, own_size = self.model, _size(image.shape[:2])
        set_threshold(model, threshold)
        if self.resizes:
            size = size_within(own_size, *limits[0].double().unbind())
            resized = _Resize.apply(image.permute(2, 0, 1)[None], size)
            pixels = resized.float()
        else:  # TensorRT has no uint8 but for the input
            size, pixels = own_size, image.float().permute(2, 0, 1)[None]
        pixels = ((pixels.flip(1) if self.rgb else pixels) - model.pixel_mean) / model.pixel_std
        unit = model.backbone.size_divisibility
        below, right = (unit - size % unit) % unit
        images = ImageList(F.pad(pixels, (0, right, 0, below)), [size.float()])

        levels = model.backbone(images.tensor)
        with growing_limits(model, *self.limits):
            detect = _retinanet if isinstance(model, RetinaNet) else _rcnn
            boxes, scores, classes = detect(model, images, levels)

        # As detector_postprocess does.
        corner, own_boxes = own_size.flip(0).repeat(2), boxes
        if self.resizes:
            own_boxes = boxes * (corner.double() / size.flip(0).repeat(2).double()).float()
        own_boxes = torch.minimum(own_boxes.clamp(min=0), corner.float())
        results = [own_boxes, scores, classes]
        if "masks" in self.results:
            results.append(_masks(model.roi_heads, levels, boxes, classes))
        if "keypoints" in self.results:
            results += _keypoints(model.roi_heads, levels, boxes, own_boxes)
        keep = Boxes(own_boxes).nonempty().nonzero()[:, 0]
        maps = [*levels.values(), *([resized] if self.resizes else [])]
        return *(x.index_select(0, keep) for x in results), *maps


def _fold_norm(conv: Any) -> None:
    """Here, as the exporter's time grows with the square of the operators that it is given."""
    norm = getattr(conv, "norm", None)
    if type(conv) in (Conv2d, FoldedConv2d) and isinstance(
        norm, FrozenBatchNorm2d | nn.BatchNorm2d
    ):
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *cast(Any, statistics)
        )
        conv.norm = None


def _size(shape: Any) -> Tensor:
    return torch.stack(shape) if torch.jit.is_tracing() else torch.tensor(shape)


def _fields(found: Instances) -> tuple[Tensor, Tensor, Tensor]:
    return found.pred_boxes.tensor, found.scores, found.pred_classes


def _rcnn(model: Any, images: ImageList, levels: dict[str, Tensor]) -> tuple[Tensor, ...]:
    proposals, _ = model.proposal_generator(images, levels)
    return _fields(model.roi_heads._forward_box(levels, proposals)[0])


def _retinanet(model: Any, images: ImageList, levels: dict[str, Tensor]) -> tuple[Tensor, ...]:
    decode = model._decode_per_level_predictions

    def decode_then_limit(*args: Any) -> Instances:
        """detectron2 0.6 applies the limit in Python, where no trace follows it."""
        *predictions, limit, size = args
        return decode(*predictions, sys.maxsize, size)[:limit]

    model._decode_per_level_predictions = decode_then_limit
    features = [levels[name] for name in model.head_in_features]
    found = model.forward_inference(images, features, model.head(features))[0]
    del model._decode_per_level_predictions
    return _fields(found)


def _with_spare(boxes: Tensor) -> list[Boxes]:
    """Runtimes fail on an empty batch."""
    return [Boxes(torch.cat([boxes, torch.tensor([[0.0, 0, 1, 1]])]))]


def _keypoints(heads: Any, levels: dict[str, Tensor], boxes: Tensor, own: Tensor) -> list[Tensor]:
    """Each heat map's best cell within the ``own`` boxes, with its score. And the maps."""
    features = [levels[name] for name in heads.keypoint_in_features]
    maps = heads.keypoint_head.layers(heads.keypoint_pooler(features, _with_spare(boxes)))
    side = int(maps.shape[3])
    scores, cells = (x[:-1] for x in maps.flatten(2).softmax(dim=2).max(dim=2))
    rows = (cells.float() / side).floor()
    places = (torch.stack([cells.float() - rows * side, rows], dim=2) + 0.5) / side
    points = own[:, None, :2] + places * (own[:, None, 2:] - own[:, None, :2])
    return [torch.cat([points, scores[..., None]], dim=2), maps[:-1]]


def _masks(heads: Any, levels: dict[str, Tensor], boxes: Tensor, classes: Tensor) -> Tensor:
    pooled = heads.mask_pooler(
        [levels[name] for name in heads.mask_in_features], _with_spare(boxes)
    )
    logits, count = heads.mask_head.layers(pooled), heads.mask_head.predictor.out_channels
    rows = torch.arange(boxes.shape[0]) * count + (classes if count > 1 else 0)
    return logits.flatten(0, 1).index_select(0, rows).sigmoid()


class _Resize(torch.autograd.Function):
    """Pillow's bilinear resize of (1, 3, H, W) uint8, which is ONNX's with antialiasing."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, size: Tensor) -> Tensor:
        image = Image.fromarray(pixels[0].permute(1, 2, 0).numpy())
        resized = image.resize(tuple(size.tolist()[::-1]), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1)[None]

    @staticmethod
    def symbolic(g: Any, pixels: Any, size: Any) -> Any:
        shape = g.op("Concat", g.op("Constant", value_t=torch.tensor([1, 3])), size, axis_i=0)
        resized = _antialiased(g, pixels, shape, mode_s="linear")
        return resized.setType(pixels.type().with_sizes([1, 3, None, None]))


def _antialiased(g: Any, x: Any, shape: Any, **options: Any) -> Any:
    absent = g.op("prim::Constant").setType(torch.OptionalType.ofTensor())
    return g.op("Resize", x, absent, absent, shape, antialias_i=1, exclude_outside_i=1, **options)


@contextmanager
def exporting_bicubic(opset: int) -> Iterator[None]:
    """timm's transformers resize their position embedding in a way that torch has no rule for."""

    def bicubic(g: Any, x: Any, size: Any, *_: Any) -> Any:
        leading = g.op("Gather", g.op("Shape", x), g.op("Constant", value_t=torch.tensor([0, 1])))
        shape = g.op("Concat", leading, g.op("Cast", size, to_i=_INT64), axis_i=0)
        return _antialiased(g, x, shape, mode_s="cubic", cubic_coeff_a_f=-0.5)

    torch.onnx.register_custom_op_symbolic(name := "aten::_upsample_bicubic2d_aa", bicubic, opset)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, opset)


def _regions(boxes: list[Boxes]) -> Tensor:
    """Of the one image. The stock function exports as a Loop."""
    return F.pad(boxes[0].tensor, (1, 0))


class _OneImagePooler(ROIPooler):
    def forward(self, levels: list[Tensor], boxes: list[Boxes]) -> Tensor:
        canonical = self.canonical_box_size, self.canonical_level
        assigned = assign_boxes_to_levels(boxes, self.min_level, self.max_level, *canonical)
        members = [(assigned == i).nonzero()[:, 0] for i in range(len(levels))]
        parts = zip(self.level_poolers, levels, members, strict=True)
        regions = _regions(boxes)
        pooled = torch.cat([pool(x, regions.index_select(0, own)) for pool, x, own in parts])
        return pooled.index_select(0, torch.cat(members).argsort())


class _OneImageAllLevelPooler(AllLevelPooler):
    regions = staticmethod(_regions)


_TRACEABLE: dict[type, type] = {ROIPooler: _OneImagePooler, AllLevelPooler: _OneImageAllLevelPooler}
