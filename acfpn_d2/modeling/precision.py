"""What ``MODEL.PRECISION`` means on a device."""

from typing import Any

import torch
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.roi_heads import BaseMaskRCNNHead, FastRCNNOutputLayers
from torch import Tensor, nn

PRECISIONS = ("float32", "reduced", "bfloat16")


def reduced_dtype(precision: str, device: str | torch.device) -> torch.dtype | None:
    """The dtype for autocast. "reduced" takes only what the hardware runs natively."""
    if precision != "reduced":
        return torch.bfloat16 if precision == "bfloat16" else None
    device_type = torch.device(device).type
    if device_type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return (
        torch.bfloat16 if device_type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None
    )


def widen_predictions(model: nn.Module) -> None:
    """Scores and masks are made in float32: bf16 has 128 values between 0.5 and 1."""
    for module in model.modules():
        if isinstance(module, FastRCNNOutputLayers | RetinaNetHead):
            module.register_forward_hook(_widen_output)
        elif isinstance(module, BaseMaskRCNNHead) and hasattr(module, "predictor"):
            module.predictor.register_forward_hook(_widen_output)


def _widen_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.float()
    return type(output)(_widen_output(module, inputs, part) for part in output)
