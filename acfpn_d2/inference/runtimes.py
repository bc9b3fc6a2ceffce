"""Running an exported file, on onnxruntime or on OpenVINO, in place of a torch detector."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes, Instances
from detectron2.structures.keypoints import heatmaps_to_keypoints
from torch import Tensor, nn

from ..checkpoint.exported import GPU_PROVIDERS, import_onnx, import_openvino, is_for_openvino
from ..data.images import file_digest
from ..modeling.detectors import head_setting

# Constants in the file, so that it takes the image alone. Here they are inputs again.
THRESHOLD, SIZE_LIMITS = SETTINGS = "threshold", "size_limits"
RESIZED = "resized"  # the image, in a graph that resizes it


class Session:
    """An exported file, ready to run.

    Args:
        also: further tensors of the graph to give, by name. Unless ``RESIZED`` is among them, each
            image must come at its final size.
    """

    def __init__(self, path: Path, device: str = "cpu", also: Sequence[str] = ()) -> None:
        opener = _open_openvino if is_for_openvino(path) else _open_onnx
        self._inputs, self._run = opener(path, torch.device(device), also)

    def __call__(
        self, image: np.ndarray, threshold: float, limits: Sequence[int]
    ) -> dict[str, Tensor]:
        """``image`` is (H, W, 3) in BGR. ``limits`` are the short side and the longest long one."""
        feeds = {
            "image": np.ascontiguousarray(image),
            THRESHOLD: np.array(threshold, np.float32),
            SIZE_LIMITS: np.array(limits, np.int64),
        }
        outputs = self._run({name: feeds[name] for name in self._inputs})
        return {name: torch.from_numpy(values) for name, values in outputs.items()}


def _open_onnx(path: Path, device: torch.device, also: Sequence[str]) -> tuple[list[str], Any]:
    onnx, runtime = import_onnx()
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for index in reversed(range(len(graph.initializer))):
        if (constant := graph.initializer[index]).name in SETTINGS:
            described = constant.name, constant.data_type, constant.dims
            graph.input.append(onnx.helper.make_tensor_value_info(*described))
            del graph.initializer[index]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in also)

    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would keep the cores from pasting masks, and from reading the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    offered = runtime.get_available_providers() if device.type == "cuda" else ()
    gpus = [(name, {"device_id": device.index or 0}) for name in GPU_PROVIDERS if name in offered]
    providers = [*gpus, "CPUExecutionProvider"]
    session = runtime.InferenceSession(model.SerializeToString(), options, providers=providers)
    names = [output.name for output in graph.output]

    def run(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, feeds), strict=True))

    return [one.name for one in graph.input], run


def _open_openvino(path: Path, _: torch.device, also: Sequence[str]) -> tuple[list[str], Any]:
    openvino = import_openvino()
    model = (core := openvino.Core()).read_model(path)
    for node in model.get_ops():
        is_resize = node.get_type_name() == "Interpolate" and RESIZED in node.output(0).get_names()
        if is_resize and RESIZED not in also:
            node.output(0).replace(node.input_value(0))  # it takes as long for an equal size
        elif (name := node.get_friendly_name()) in SETTINGS:
            stored = node.output(0)
            given = openvino.op.Parameter(stored.get_element_type(), stored.get_partial_shape())
            stored.replace(given.output(0))
            given.output(0).set_names({name})
            model.add_parameters([given])
    names = [output.get_friendly_name() for output in model.get_results()] + list(also)
    model.add_outputs(list(also))
    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # newer CPUs would get bf16, for boxes too
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # two jobs would share the same cores
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    lock = threading.Lock()

    def run(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with lock:
            return dict(zip(names, request.infer(feeds).to_tuple(), strict=True))

    return [one.any_name for one in model.inputs], run


class ExportedDetector(nn.Module):
    """Called as a ``GeneralizedRCNN`` in evaluation is."""

    def __init__(self, cfg: CfgNode, path: Path) -> None:
        super().__init__()
        self.session, self.path = Session(path, cfg.MODEL.DEVICE), path
        self.test_score_thresh = head_setting(cfg, "SCORE_THRESH_TEST")
        self.is_rgb = cfg.INPUT.FORMAT == "RGB"
        self.has_masks, self.has_keypoints = cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON

    def digest(self) -> bytes:
        weights = self.path.with_suffix(".bin") if is_for_openvino(self.path) else self.path
        return file_digest(str(weights))

    def forward(self, samples: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        found = self.inference(samples)
        return GeneralizedRCNN._postprocess(found, samples, [one.image_size for one in found])

    def inference(self, samples: list[dict[str, Any]]) -> list[Instances]:
        """In the pixels of the resized images, and with small masks."""
        return [self._detect(sample["image"]) for sample in samples]

    def _detect(self, image: Tensor) -> Instances:
        size = tuple(image.shape[1:])
        # It is resized already, to the very pixels that the checkpoint would be given.
        outputs = self.session(
            as_graph_input(image, self.is_rgb), self.test_score_thresh, sorted(size)
        )
        found = Instances(size, pred_boxes=Boxes(outputs["boxes"]), scores=outputs["scores"])
        found.pred_classes = outputs["classes"].long()
        if self.has_masks:
            found.pred_masks = outputs["masks"][:, None]
        if self.has_keypoints:
            maps = outputs["keypoint_heatmaps"]
            found.pred_keypoints = heatmaps_to_keypoints(maps, outputs["boxes"])[:, :, [0, 1, 3]]
            found.pred_keypoint_heatmaps = maps
        return found


def as_graph_input(image: Tensor, is_rgb: bool) -> np.ndarray:
    """A model's (3, H, W) to an exported graph's (H, W, 3) in BGR."""
    return (image.flip(0) if is_rgb else image).permute(1, 2, 0).contiguous().numpy()
