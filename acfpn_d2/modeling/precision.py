"""What ``MODEL.PRECISION`` means on a device, and what must stay in float32 under any autocast."""

from typing import Any

import torch
from detectron2.modeling import ROIHeads
from detectron2.modeling.poolers import ROIPooler
from torch import Tensor, nn

from .panet import AllLevelPooler

PRECISIONS = ("float32", "reduced", "bfloat16")
# detectron2's names for the layers that give scores, boxes, masks and keypoints.
_LAST_LAYERS = ("cls_score", "bbox_pred", "predictor", "prediction", "score_lowres")


def reduced_dtype(precision: str, device: str | torch.device) -> torch.dtype | None:
    """The dtype for autocast. "reduced" takes only what the hardware runs natively."""
    if precision != "reduced":
        return torch.bfloat16 if precision == "bfloat16" else None
    device_type = torch.device(device).type
    if device_type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()  # not in torch 2.4
    return torch.bfloat16 if device_type == "cpu" and native else None


def keep_results_precise(model: nn.Module) -> None:
    """Give the ROI heads their maps in float32, and take the predictions in float32.

    Poolers round boxes to the map's dtype, and keypoints are rounded to their heat map's: bf16
    can't hold 833. It also has only 128 scores between 0.5 and 1. Hooks serve anybody's heads.
    """
    for name, module in model.named_modules():
        # The poolers too, as given boxes don't pass through the heads' forward.
        if isinstance(module, ROIHeads | ROIPooler | AllLevelPooler):
            module.register_forward_pre_hook(_widen_inputs)
        elif name.rpartition(".")[2] in _LAST_LAYERS and not name.startswith("backbone."):
            module.register_forward_hook(_widen_output)


def _widen_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return _widened(inputs)


def _widen_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    return _widened(output)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if type(value) is dict:
        return {name: _widened(part) for name, part in value.items()}
    return value
