"""Putting weights into a model, if they fit it."""

import logging
import re

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from ..data.classes import Classes
from ..errors import InputError
from ..modeling.detnet import NEW_STAGES
from ..modeling.fit import Fit, some
from .class_rows import rows_by_name
from .weights import Weights, non_finite

logger = logging.getLogger(__name__)

# No ImageNet ResNet has a deformable block's offsets, or DetNet's own stages.
_PRETRAINED = rf"backbone\.bottom_up\.(?!.*({'|'.join(['_offset', *NEW_STAGES])}))"
_RESNET_BLOCK = r"(?:.*\.)?({})\.\d+\..*(weight|running_var)$"


def load_exactly(model: nn.Module, weights: Weights) -> None:
    """For evaluation and for resuming: every tensor must have its counterpart."""
    fit = _load(model, _in_models_names(model, weights))
    if faults := fit.faults():
        raise InputError(
            f"{weights.source} doesn't fit the model:\n{faults}\n"
            "Give MODEL.WEIGHTS a trained detector, with the config that it was trained with: the "
            "same backbone, MODEL.RESNETS.DEPTH, heads and NUM_CLASSES."
        )


def load_for_training(model: nn.Module, weights: Weights, classes: Classes | None = None) -> None:
    """The file must fill the whole bottom-up network. The rest may start fresh.

    Args:
        classes: the model's. Those that the file has too keep their rows in the last layers.
    """
    given, trained = _in_models_names(model, weights), weights.classes
    if classes and trained and classes.names != trained.names:
        layers = {**given, **rows_by_name(given, trained, model.state_dict(), classes)}
        given = {key: tensor for key, tensor in layers.items() if tensor is not None}
    fit = _load(model, given)
    if not fit.loaded:
        raise InputError(
            f"{weights.source} fills nothing of the model. It has {some(fit.unused)}.\n"
            "Give MODEL.WEIGHTS a detectron2 checkpoint, or a torchvision or timm ResNet."
        )
    # A stage that the model lacks may be left over, but no block of a stage that it has.
    blocks = (re.match(_RESNET_BLOCK.format(r"res\d"), key) for key in fit.loaded)
    stages = "|".join({block[1] for block in blocks if block})
    if faults := fit.where(_PRETRAINED, unused=_RESNET_BLOCK.format(stages)).faults():
        raise InputError(
            f"{weights.source} is another network than the config's:\n{faults}\n"
            "Set MODEL.RESNETS.DEPTH, its widths and NORM, or MODEL.TIMM.NAME, to the file's, or "
            "give other weights."
        )

    logger.info(f"Weights: {weights.source}")
    for label, modules in fit.summary().items():
        if modules:
            logger.info(f"  {label}: {', '.join(modules)}")
    if classes and trained and (new := classes.without(trained)) and len(new) < len(classes):
        logger.info(f"  The last layers keep their classes by name. These start anew: {new}")
    if getattr(getattr(model, "backbone", None), "context_gain", 1) < 1:
        logger.info("  The context branch comes in gradually, over SOLVER.WARMUP_ITERS steps.")


def require_tensors(weights: Weights) -> None:
    if weights.exported:
        raise InputError(
            f"{weights.source} is an exported model, which can only predict and be scored. Give "
            "the checkpoint that it was made from."
        )


def _in_models_names(model: nn.Module, weights: Weights) -> dict[str, Tensor]:
    require_tensors(weights)
    if broken := non_finite(weights.state):
        raise InputError(
            f"{weights.source} has non-finite values (NaN or inf) in {some(broken)}. "
            "Its training diverged: use an earlier checkpoint."
        )
    if not weights.extras.get("matching_heuristics"):
        return dict(weights.state)
    is_caffe2 = weights.extras.get("__author__") == "Caffe2"
    given = align_and_update_state_dicts(model.state_dict(), dict(weights.state), is_caffe2)
    for name, norm in model.named_modules():
        # Caffe2's files have the statistics folded into the scale and the shift.
        if isinstance(norm, FrozenBatchNorm2d) and f"{name}.weight" in given:
            given.setdefault(f"{name}.running_mean", torch.zeros(norm.num_features))
            given.setdefault(f"{name}.running_var", torch.ones(norm.num_features))
    return given


def _load(model: nn.Module, given: dict[str, Tensor]) -> Fit:
    fit = Fit.of(model.state_dict(), given)
    fitting = {key: tensor for key, tensor in given.items() if key not in fit.misshapen}
    model.load_state_dict(fitting, strict=False)
    return fit
