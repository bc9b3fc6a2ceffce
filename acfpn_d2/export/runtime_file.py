"""Writing a detector for a runtime. The file is kept only if it is right."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.modeling import PanopticFPN
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead

from ..checkpoint import Weights
from ..checkpoint.exported import ENTRIES, import_onnx, import_openvino, is_for_openvino
from ..config import flatten
from ..data.images import ImageSource, as_photo
from ..data.shapes import scene
from ..errors import InputError
from ..inference import Predictor
from ..inference.runtimes import SIZE_LIMITS, THRESHOLD
from .comparison import compare, example_inputs
from .graph import DetectorGraph
from .int8_check import Int8Check
from .sharing import public_entries
from .tracing import trace


def write_for_runtime(
    predictor: Predictor,
    weights: Weights,
    files: list[Path],
    image: ImageSource | None,
    int8: Int8Check | None,
    tensorrt: bool,
) -> None:
    onnx, _ = import_onnx()
    if is_for_openvino(output := files[0]):
        import_openvino()
    _require_exportable(predictor)
    photo = scene(np.random.default_rng(0))[0] if image is None else as_photo(image)

    given = predictor.cfg.INPUT
    graph = DetectorGraph(predictor.cfg, predictor.model, tensorrt).eval()
    settings = {THRESHOLD: np.array(predictor.threshold, np.float32)}
    if graph.resizes:
        settings[SIZE_LIMITS] = np.array([given.MIN_SIZE_TEST, given.MAX_SIZE_TEST])
    example = example_inputs(predictor, photo, graph.resizes)
    model = trace(graph, example, settings)
    # A level that no head reads is gone.
    maps = [name for node in model.graph.node for name in node.output if name in graph.maps]
    onnx.helper.set_model_props(model, _metadata(predictor, weights, graph.resizes))

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as folder:
        _save(model, draft := Path(folder, output.name))
        compare(draft, predictor, photo, maps, example[1].item())
        if int8:
            from .int8 import Quantizer, Target  # it imports onnx, which is an extra

            runtime: Target = "openvino" if is_for_openvino(output) else "onnxruntime"
            quantizer = Quantizer(model, "tensorrt" if tensorrt else runtime)
            quantizer.apply(quantizer.measure(int8.calibration_inputs(), Path(folder)))
            _save(model, draft)
            int8.require_accuracy(draft)
        for file in reversed(files):  # the one that names the model appears last
            Path(folder, file.name).replace(file)


def _save(model: Any, path: Path) -> None:
    if not is_for_openvino(path):
        path.write_bytes(model.SerializeToString())
        return
    openvino = import_openvino()
    converted = openvino.Core().read_model(model.SerializeToString(), b"")
    for result, described in zip(converted.get_results(), model.graph.output, strict=True):
        result.set_friendly_name(described.name)
    for node in converted.get_ops():
        # It takes note of antialiasing, but does it only in Pillow's modes.
        if node.get_type_name() == "Interpolate" and (own := node.get_attributes())["antialias"]:
            node.set_attribute(
                "mode", "bicubic_pillow" if "cubic" in own["mode"] else "bilinear_pillow"
            )
    for entry in model.metadata_props:
        converted.set_rt_info(entry.value, [entry.key])
    try:
        openvino.save_model(converted, path, compress_to_fp16=False)
    except RuntimeError as error:  # its own kind for a full disk
        raise OSError(str(error).strip().rpartition("\n")[2]) from error


def _require_exportable(predictor: Predictor) -> None:
    values = flatten(predictor.cfg)
    allowed: dict[str, list[Any]] = {
        "MODEL.PRECISION": ["float32"],
        "MODEL.COMPILE": [False],
        "INPUT.FORMAT": ["BGR", "RGB"],
    }
    for key, choices in allowed.items():
        if values[key] not in choices:
            raise InputError(f"A model with {key} {values[key]} can't be exported to a runtime.")
    model: Any = predictor.model
    own_masks = values["MODEL.MASK_ON"] and not isinstance(
        model.roi_heads.mask_head, MaskRCNNConvUpsampleHead
    )
    if own_masks or isinstance(model, PanopticFPN):
        key = "MODEL.ROI_MASK_HEAD.NAME" if own_masks else "MODEL.META_ARCHITECTURE"
        raise InputError(f"A model with {key} {values[key]} can't be exported to a runtime.")
    if any(values["MODEL.RESNETS.DEFORM_ON_PER_STAGE"]):
        raise InputError(
            "A ResNet with MODEL.RESNETS.DEFORM_ON_PER_STAGE can't be exported: onnxruntime has no "
            "grouped deformable convolution."
        )


def _metadata(predictor: Predictor, weights: Weights, resizes: bool) -> dict[str, str]:
    cfg = predictor.cfg
    size = {"short_side": cfg.INPUT.MIN_SIZE_TEST, "max_long_side": cfg.INPUT.MAX_SIZE_TEST}
    pixels = {
        "channel_order": cfg.INPUT.FORMAT,
        "pixel_mean": cfg.MODEL.PIXEL_MEAN,
        "pixel_std": cfg.MODEL.PIXEL_STD,
    }
    preprocessing = {
        "input": "uint8 (height, width, 3), BGR, upright, of any size",
        "in_graph": pixels | size if resizes else pixels,
        "before_graph": {"tile": cfg.INPUT.TILE} | ({} if resizes else size),
    }
    entries = public_entries(predictor, weights, with_recipe=False)
    del entries["model"]
    values = {
        "class_names": predictor.class_names,
        "class_ids": predictor.class_ids,
        "keypoint_names": predictor.keypoint_names,
        "preprocessing": preprocessing,
        "score_threshold": predictor.threshold,
        ENTRIES: entries,
    }
    return {key: json.dumps(value) for key, value in values.items()}
