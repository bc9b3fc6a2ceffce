"""Tracing a detector, describing it, and keeping the file only if it is right."""

import io
import json
import math
import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.modeling import PanopticFPN
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from PIL import Image

from ..config import flatten
from ..data.images import ImageSource, as_photo
from ..data.shapes import scene
from ..errors import InputError
from ..inference import Predictor
from ..paths import atomic_write
from .comparison import as_input, compare, threshold_with_detections
from .graph import DetectorGraph, exporting_bicubic

OPSET = 18  # RoiAlign has half-pixel coordinates since 16, and Resize antialiasing since 18
_CHECKED_SHAPES = ((1.0, 0.73), (0.59, 1.0))  # shares of the image's width and height


def export_onnx(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    image: ImageSource | None = None,
    **options: Any,
) -> None:
    """Write a checkpoint's detector, from the raw image to the detections, as an ONNX file.

    Args:
        image: to compare onnxruntime with torch on. By default, one is generated.
        options: those of ``Predictor.from_checkpoint``, but for ``device``.

    Raises:
        InputError: also if the two disagree. No file is left then.
    """
    output = Path(output).expanduser()
    if output.exists():
        raise InputError(f"{output} exists. Remove it, or give another name.")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("Export needs two more packages: pip install onnx onnxruntime")
    photo = scene(np.random.default_rng(0))[0] if image is None else as_photo(image)
    predictor = Predictor.from_checkpoint(checkpoint, device="cpu", **options)
    _require_exportable(predictor)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(output) as file:
            file.write(_checked_model(predictor, photo))
    except OSError as error:
        raise InputError(f"{output} can't be written: {error.strerror}.") from None


def _require_exportable(predictor: Predictor) -> None:
    values = flatten(predictor.cfg)
    allowed: dict[str, list[Any]] = {
        "MODEL.KEYPOINT_ON": [False],
        "MODEL.PRECISION": ["float32"],
        "MODEL.COMPILE": [False],
        "INPUT.FORMAT": ["BGR", "RGB"],
    }
    for key, choices in allowed.items():
        if values[key] not in choices:
            raise InputError(f"A model with {key} {values[key]} can't be exported to ONNX.")
    model: Any = predictor.model
    own_masks = values["MODEL.MASK_ON"] and not isinstance(
        model.roi_heads.mask_head, MaskRCNNConvUpsampleHead
    )
    if own_masks or isinstance(model, PanopticFPN):
        key = "MODEL.ROI_MASK_HEAD.NAME" if own_masks else "MODEL.META_ARCHITECTURE"
        raise InputError(f"A model with {key} {values[key]} can't be exported to ONNX.")
    if any(values["MODEL.RESNETS.DEFORM_ON_PER_STAGE"]):
        raise InputError(
            "A ResNet with MODEL.RESNETS.DEFORM_ON_PER_STAGE can't be exported: onnxruntime has no "
            "grouped deformable convolution."
        )


def _checked_model(predictor: Predictor, photo: Image.Image) -> bytes:
    import onnx

    cfg, threshold = predictor.cfg, predictor.threshold
    graph = DetectorGraph(cfg, predictor.model).eval()
    model = onnx.load_from_string(_trace(graph, photo, threshold_with_detections(predictor, photo)))
    _drop_splits_by_image(model.graph)

    # The threshold is an input and the maps are outputs, only for the comparison's sake.
    crops = [
        photo.crop((0, 0, math.ceil(across * photo.width), math.ceil(down * photo.height)))
        for across, down in _CHECKED_SHAPES
    ]
    compare(model.SerializeToString(), predictor, crops)
    del model.graph.input[1:], model.graph.output[len(graph.results) :]
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.array(threshold, "f"), "threshold")
    )
    onnx.helper.set_model_props(model, _metadata(predictor, threshold))
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _trace(graph: DetectorGraph, photo: Image.Image, threshold: float) -> bytes:
    free = {name: {0: "detections"} for name in graph.results}
    for name in graph.output_names[len(free) :]:
        free[name] = {2: f"{name}_height", 3: f"{name}_width"}
    with (
        io.BytesIO() as buffer,
        torch.no_grad(),
        warnings.catch_warnings(),
        exporting_bicubic(OPSET),
    ):
        warnings.simplefilter("ignore")  # of branches on shapes, which the comparison is there for
        torch.onnx.export(
            graph,
            (torch.from_numpy(as_input(photo)), torch.tensor(threshold)),
            buffer,  # type: ignore[arg-type]
            input_names=["image", "threshold"],
            output_names=graph.output_names,
            dynamic_axes={"image": {0: "height", 1: "width"}, **free},
            opset_version=OPSET,
            dynamo=False,  # detectron2's heads trace, but torch.export can't follow them
        )
        return buffer.getvalue()


def _drop_splits_by_image(graph: Any) -> None:
    """detectron2 splits its results by image, and the trace has frozen the one image's count."""
    counts = set()
    for node in graph.node:
        if node.op_type == "Split" and len(node.output) == 1:
            node.op_type = "Identity"
            counts.update(node.input[1:])
            del node.input[1:], node.attribute[:]
    counts -= {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.node))):
        if counts.intersection(graph.node[index].output):
            del graph.node[index]


def _metadata(predictor: Predictor, threshold: float) -> dict[str, str]:
    cfg = predictor.cfg
    preprocessing = {
        "input": "uint8 (height, width, 3), BGR, upright, of any size",
        "in_graph": {
            "short_side": cfg.INPUT.MIN_SIZE_TEST,
            "max_long_side": cfg.INPUT.MAX_SIZE_TEST,
            "channel_order": cfg.INPUT.FORMAT,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        },
    }
    values = {
        "class_names": predictor.class_names,
        "class_ids": predictor.class_ids,
        "preprocessing": preprocessing,
        "score_threshold": threshold,
    }
    return {key: json.dumps(value) for key, value in values.items()}
