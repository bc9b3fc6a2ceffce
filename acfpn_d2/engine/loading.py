"""Putting weights into a model, and judging how well they fit."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from detectron2.checkpoint import DetectionCheckpointer
from torch import Tensor, nn

from ..errors import InputError
from ..modeling.detnet import NEW_STAGES
from .weights import Weights

logger = logging.getLogger(__name__)

_BOTTOM_UP = "backbone.bottom_up."
_BOOKKEEPING = re.compile(r"(num_batches_tracked|pixel_(mean|std)|\.settings|\.context_gain)$")
# No ImageNet ResNet has a deformable block's offsets, or DetNet's own stages.
_NEW = re.compile("|".join(["_offset", *NEW_STAGES]))
_RESNET_BLOCK = re.compile(r"(?:^|\.)(res\d)\.\d+\..*(weight|running_var)$")


@dataclass
class _Fit:
    """Tensors' names. ``missing`` has all that the model didn't get, the misshapen too."""

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    misshapen: list[str]


def load_exactly(model: nn.Module, weights: Weights) -> None:
    """For evaluation and for resuming: every tensor must have its counterpart."""
    fit = _load(model, weights)
    if fit.missing or fit.unused:
        raise InputError(
            f"{weights.source} doesn't fit the model:\n{_faults(fit)}\n"
            "Give MODEL.WEIGHTS a trained detector, with the config that it was trained with: the "
            "same backbone, MODEL.RESNETS.DEPTH, heads and NUM_CLASSES."
        )


def load_for_training(model: nn.Module, weights: Weights) -> None:
    """The file must fill the whole bottom-up network. The rest may start fresh."""
    fit = _load(model, weights)
    if not fit.loaded:
        raise InputError(
            f"{weights.source} fills nothing of the model. It has {_some(fit.unused)}.\n"
            "Give MODEL.WEIGHTS a detectron2 checkpoint, or a torchvision or timm ResNet."
        )
    stages = {match[1] for key in fit.loaded if (match := _RESNET_BLOCK.search(key))}
    resnet = _Fit(
        fit.loaded,
        [key for key in fit.missing if key.startswith(_BOTTOM_UP) and not _NEW.search(key)],
        [key for key in fit.unused if (match := _RESNET_BLOCK.search(key)) and match[1] in stages],
        [key for key in fit.misshapen if key.startswith(_BOTTOM_UP)],
    )
    if resnet.missing or resnet.unused:
        raise InputError(
            f"{weights.source} is another network than the config's:\n{_faults(resnet)}\n"
            "Set MODEL.RESNETS.DEPTH, its widths and NORM to the file's, or give other weights."
        )

    logger.info(f"Weights: {weights.source}")
    fresh = _parts(fit.missing)
    whole = [part for part in _parts(fit.loaded) if part not in fresh]
    for label, parts in (("loaded", whole), ("fresh", fresh), ("unused", _parts(fit.unused))):
        if parts:
            logger.info(f"  {label}: {', '.join(parts)}")
    if getattr(getattr(model, "backbone", None), "context_gain", 1) < 1:
        logger.info("  The context branch comes in gradually, over SOLVER.WARMUP_ITERS steps.")


def non_finite(state: Mapping[str, Tensor]) -> list[str]:
    return [key for key, tensor in state.items() if not torch.isfinite(tensor).all()]


def _load(model: nn.Module, weights: Weights) -> _Fit:
    if broken := non_finite(weights.state):
        raise InputError(
            f"{weights.source} has non-finite values (NaN or inf) in {_some(broken)}. "
            "Its training diverged: use an earlier checkpoint."
        )
    # The checkpointer's own `load` would read the file again, with pickle.
    content = {**weights.extras, "model": dict(weights.state)}
    result = DetectionCheckpointer(model)._load_model(content)
    expected = [key for key in model.state_dict() if not _BOOKKEEPING.search(key)]
    missing = set(result.missing_keys)
    if not weights.extras.get("matching_heuristics"):
        # FrozenBN makes up statistics that a file lacks, which is right for Caffe2's files alone.
        missing.update(key for key in expected if key not in weights.state)
    else:
        missing.update(
            key for key in expected if re.sub(r"running_\w+$", "weight", key) in result.missing_keys
        )
    return _Fit(
        [key for key in expected if key not in missing],
        [key for key in expected if key in missing],
        [key for key in result.unexpected_keys if not _BOOKKEEPING.search(key)],
        [f"{key} is {a} in the file, {b} in the model" for key, a, b in result.incorrect_shapes],
    )


def _faults(fit: _Fit) -> str:
    misshapen = {fault.split()[0] for fault in fit.misshapen}
    kinds = {
        "missing": [key for key in fit.missing if key not in misshapen],
        "unused": fit.unused,
        "of another shape": fit.misshapen,
    }
    return "\n".join(f"  {kind}: {_some(keys)}" for kind, keys in kinds.items() if keys)


def _some(names: list[str]) -> str:
    return "; ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def _parts(keys: Iterable[str]) -> list[str]:
    """The modules that hold ``keys``, two levels deep."""
    return list(dict.fromkeys(map(_part, keys)))


def _part(key: str) -> str:
    if key.startswith(_BOTTOM_UP) and (new := _NEW.search(key)):
        return _BOTTOM_UP + new[0].replace("_", "*_")
    return re.sub(r"\.fpn_\w+", ".fpn_*", ".".join(key.split(".")[:-1][:2]) or key)
