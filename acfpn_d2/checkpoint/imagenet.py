"""torchvision's and timm's ResNets, turned into detectron2's."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_NORM_EPS = 1e-5
# timm has variants, such as resnetblur50, with the same tensors and another function.
_PLAIN_RESNET = re.compile(r"(wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d")
_RENAMES = (
    (r"^(conv1|bn1)\.", r"stem.\1."),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)


def is_torchvision_resnet(state: dict[str, Tensor]) -> bool:
    return "layer1.0.conv1.weight" in state


def _model_card(weights_file: Path) -> dict[str, Any]:
    """timm's ``config.json`` of some ResNet. Other programs' files have that name too."""
    try:
        card = json.loads(weights_file.with_name("config.json").read_bytes())
        is_timms = isinstance(card["pretrained_cfg"], dict)
        return card if is_timms and re.fullmatch(r"\w*res\w+", card["architecture"]) else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def convert_resnet(
    state: dict[str, Tensor], file: Path
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors under detectron2's names, and the settings that they need.

    The stem is rewritten to take detectron2's default input: BGR in 0..255, less the mean.
    """
    card = _model_card(file)
    architecture = card.get("architecture", "resnet50")
    plain = _PLAIN_RESNET.fullmatch(architecture) and not any(".se." in key for key in state)
    if not (plain and {"conv1.weight", "bn1.running_var"} <= state.keys()):
        raise InputError(
            f"{file} is a ResNet variant that detectron2 doesn't build. Use a plain ResNet or "
            "ResNeXt with batch norm, such as hf://timm/resnet50.tv_in1k."
        )
    mean = card.get("pretrained_cfg", {}).get("mean", _IMAGENET_MEAN)
    std = torch.tensor(card.get("pretrained_cfg", {}).get("std", _IMAGENET_STD)) * 255

    converted = {}
    for key, tensor in state.items():
        if not key.startswith("fc.") and not key.endswith("num_batches_tracked"):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            converted[key] = tensor.float()

    # The norm takes the std's common factor. Weights 57 times smaller would learn 57² times too
    # fast if the stem is unfrozen.
    factor = std.mean()
    stem = "stem.conv1."
    on_rgb = converted[stem + "weight"] * (factor / std)[:, None, None]
    converted[stem + "weight"] = on_rgb.flip(1)
    converted[stem + "norm.running_mean"] = converted[stem + "norm.running_mean"] * factor
    variance = converted[stem + "norm.running_var"]
    converted[stem + "norm.running_var"] = (variance + _NORM_EPS) * factor**2 - _NORM_EPS

    settings = {
        "INPUT.FORMAT": "BGR",
        "MODEL.PIXEL_MEAN": [round(255 * channel, 3) for channel in reversed(mean)],
        "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
    }
    return {f"backbone.bottom_up.{key}": tensor for key, tensor in converted.items()}, settings
