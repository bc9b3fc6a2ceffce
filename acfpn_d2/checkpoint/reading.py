"""From ``MODEL.WEIGHTS`` to tensors and what is known of them. No file's code is run."""

import os
import pickle
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from detectron2.utils.file_io import PathManager
from torch import Tensor

from ..errors import InputError
from .exported import is_exported, is_for_openvino, read_entries
from .imagenet import convert_resnet, is_torchvision_resnet
from .weights import Weights

SHARED = "model.pth"  # what a repository of ours holds
_HUB = "hf://"
_HUB_EXAMPLE = "hf://timm/resnet50.tv_in1k"


def read_weights(source: str, role: str = "MODEL.WEIGHTS", convert: bool = True) -> Weights:
    """Read a checkpoint, an exported file, detectron2's ``.pkl``, or an ImageNet ResNet.

    Args:
        convert: turn such a ResNet into detectron2's.
    """
    file = _download_from_hub(source) if source.startswith(_HUB) else _local_file(source, role)
    try:
        content = read_entries(file) if is_exported(file) else _read_file(file)
    except InputError:
        raise
    except Exception as error:  # each format's reader fails in its own way
        refused = isinstance(error, pickle.UnpicklingError)
        cause = "it is damaged, or could run code" if refused else first_line(error)
        other_way = "" if is_exported(file) else ", or save its state_dict alone"
        raise InputError(
            f"{source} can't be read as weights: {cause}. "
            f"Copy it again if it is damaged{other_way}."
        ) from None

    if is_exported(file):
        return replace(Weights.of(source, {}, content), exported=file)
    state, extras = _split(content)
    if not state:
        raise InputError(f"{source} holds no tensors.")
    if convert and is_torchvision_resnet(state):
        return Weights(source, *convert_resnet(state, file))
    return Weights.of(source, state, extras)


def _download_from_hub(source: str) -> Path:
    import huggingface_hub  # slow to import, and most runs don't need it

    owner, _, rest = source.removeprefix(_HUB).partition("/")
    name, _, filename = rest.partition("/")
    if not (owner and name):
        raise InputError(f"MODEL.WEIGHTS is {source}, but must be like {_HUB_EXAMPLE}.")
    download = partial(huggingface_hub.hf_hub_download, f"{owner}/{name}")
    missing = huggingface_hub.errors.EntryNotFoundError
    try:
        try:
            file = download(filename or "model.safetensors")
        except missing:
            if filename:
                raise
            file = download(SHARED)
        with suppress(missing):  # it lands beside the weights
            beside = (
                str(PurePosixPath(filename).with_suffix(".bin")) if is_for_openvino(file) else ""
            )
            download(beside or "config.json")
    except Exception as error:  # the HTTP client, and so its errors, differ between releases
        raise InputError(
            f"{source} can't be downloaded: {first_line(error)}.\nCheck the name and the "
            "connection, or fetch the file elsewhere and give its path as MODEL.WEIGHTS."
        ) from None
    return Path(file)


def _local_file(source: str, role: str) -> Path:
    if "://" not in source:
        file = Path(source).expanduser()
        if not file.is_file():
            raise InputError(f"{role} is {source}, but there is no such file.")
        return file
    try:
        return Path(PathManager.get_local_path(source))
    except Exception as error:
        raise InputError(
            f"{source} can't be downloaded: {first_line(error)}.\nDownload it elsewhere and give "
            f"its path as MODEL.WEIGHTS, or, for ResNet-50, use MODEL.WEIGHTS {_HUB_EXAMPLE}."
        ) from None


def _read_file(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(os.fspath(file))
    if file.suffix != ".pkl":
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    with file.open("rb") as stream:
        content = _ArrayUnpickler(stream, encoding="latin1").load()
    if "model" in content and "__author__" in content:
        return content
    blobs = content.get("blobs", content)
    blobs = {name: blob for name, blob in blobs.items() if not name.endswith("_momentum")}
    return {"model": blobs, "__author__": "Caffe2", "matching_heuristics": True}


class _ArrayUnpickler(pickle.Unpickler):
    """Builds numpy arrays and plain containers, and nothing else."""

    _ALLOWED = frozenset(
        {
            "collections.OrderedDict",
            "_codecs.encode",
            "numpy.dtype",
            "numpy.ndarray",
            "numpy.core.multiarray._reconstruct",
            "numpy.core.multiarray.scalar",
            "numpy.core.numeric._frombuffer",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module.replace('numpy._core', 'numpy.core')}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return super().find_class(module, name)


def _split(content: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and whatever was saved beside them."""
    if not isinstance(content, dict):
        return {}, {}
    holder = next((k for k in ("model", "state_dict") if isinstance(content.get(k), dict)), None)
    state = {
        name.removeprefix("module."): torch.as_tensor(value)
        for name, value in (content[holder] if holder else content).items()
        if isinstance(value, Tensor | np.ndarray)
    }
    return state, {k: value for k, value in content.items() if holder and k != holder}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].split(". ")[0].rstrip(".") or type(error).__name__
