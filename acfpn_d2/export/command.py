"""The two ways out of a checkpoint: to a runtime, and to other people."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..checkpoint import Weights, read_weights
from ..checkpoint.exported import ONNX, OPENVINO, is_exported, is_for_openvino
from ..checkpoint.fitting import require_tensors
from ..data.images import ImageSource
from ..errors import InputError
from ..inference import Predictor
from .int8_check import Int8Check
from .runtime_file import write_for_runtime
from .sharing import card_path, write_shared

_Path = str | os.PathLike[str]


def export_onnx(
    checkpoint: _Path,
    output: _Path,
    *,
    image: ImageSource | None = None,
    int8: _Path | None = None,
    max_ap_loss: float | None = None,
    tensorrt: bool = False,
    **options: Any,
) -> list[Path]:
    """Write a checkpoint's detector as an ONNX graph. An .xml is that graph in OpenVINO's format.

    Args:
        image: to compare the runtime with torch on. By default, one is generated.
        int8: a dataset or a folder of images, to calibrate 8 bits on and to check them with.
        max_ap_loss: what 8 bits may lose. By default, 1.
        tensorrt: the graph takes the resized image, and keeps to TensorRT's operators.
        options: those of ``Predictor.from_checkpoint``, but for ``device``.

    Returns:
        The files, ``output`` first.

    Raises:
        InputError: also if a check fails. No file is left then.
    """
    files = [output := Path(output).expanduser()]
    if not is_exported(output):
        raise InputError(
            f"{output} must end in {ONNX}, or in {OPENVINO} for OpenVINO. A checkpoint to share "
            "ends in .pth."
        )
    if is_for_openvino(output):
        files.append(output.with_suffix(".bin"))
        if tensorrt:
            raise InputError(f"TensorRT reads {ONNX} files. Give such an output, or no --tensorrt.")
    if max_ap_loss is not None and not (int8 is not None and max_ap_loss >= 0):
        raise InputError("--max-ap-loss needs --int8, and must be 0 or more.")
    predictor, weights = _open(checkpoint, files, options)
    check = None if int8 is None else Int8Check.on(int8, predictor, weights, options, max_ap_loss)
    with _writing(output):
        write_for_runtime(predictor, weights, files, image, check, tensorrt)
    return files


def share_checkpoint(checkpoint: _Path, output: _Path, **options: Any) -> list[Path]:
    """Write a small copy with none of its owner's paths, and a model card. Returns both files."""
    files = [output := Path(output).expanduser(), card_path(output)]
    predictor, weights = _open(checkpoint, files, options)
    with _writing(output):
        write_shared(predictor, weights, files)
    return files


def _open(
    checkpoint: _Path, outputs: list[Path], options: Mapping[str, Any]
) -> tuple[Predictor, Weights]:
    for file in outputs:
        if file.exists():
            raise InputError(f"{file} exists. Remove it, or give another name.")
    require_tensors(weights := read_weights(os.fspath(checkpoint), "The checkpoint"))
    return Predictor.from_checkpoint(weights, device="cpu", **options), weights


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{output} can't be written: {error.strerror or error}.") from None
