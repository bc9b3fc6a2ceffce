"""Exported files: the libraries that open them, and the checkpoint's entries that they carry."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import InputError

ONNX, OPENVINO = ".onnx", ".xml"
ENTRIES = "acfpn"  # the key in a file's metadata
GPU_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider")
_TELEMETRY = "openvino_telemetry"


def is_exported(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (ONNX, OPENVINO)


def is_for_openvino(path: str | Path) -> bool:
    return Path(path).suffix.lower() == OPENVINO


def import_onnx() -> tuple[Any, Any]:
    """onnx and onnxruntime."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("ONNX needs two more packages: pip install onnx onnxruntime")
    # Its wheels report to their maker, and start to before the call below can stop them.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    return import_module("onnx"), runtime


def import_openvino() -> Any:
    """Without its telemetry package, through which the import alone would report to its maker."""
    if not find_spec("openvino"):
        raise InputError("An .xml model needs OpenVINO: pip install openvino")
    if _TELEMETRY in sys.modules:  # the program has imported it, and so has made its own choice
        return import_module("openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]


def can_use_gpu(path: Path) -> bool:
    if is_for_openvino(path):
        return False
    return not set(GPU_PROVIDERS).isdisjoint(import_onnx()[1].get_available_providers())


def read_entries(path: Path) -> dict[str, Any]:
    """A checkpoint's, without the tensors."""
    if is_for_openvino(path):
        if not (weights := path.with_suffix(".bin")).is_file():
            raise InputError(f"{path} needs its weights beside it, as {weights.name}.")
        model = import_openvino().Core().read_model(path)
        text = model.has_rt_info([ENTRIES]) and model.get_rt_info([ENTRIES]).astype(str)
    else:
        properties = import_onnx()[0].load(path, load_external_data=False).metadata_props
        text = next((one.value for one in properties if one.key == ENTRIES), None)
    if not text:
        raise InputError(
            f"{path} holds no config: it is from another program, or from before acfpn_d2 0.7. "
            "Export its checkpoint again."
        )
    return json.loads(text)
