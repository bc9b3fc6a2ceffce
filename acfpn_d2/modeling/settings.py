"""Settings that travel in a backbone's state, so that weights can't run under other settings.

They are JSON in a byte tensor of fixed size: detectron2's checkpointer rejects anything but a
tensor, and drops a tensor of another shape before the module sees it.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

_BYTES = 2048
# Weights that record none of these were trained with the paper's values.
BEYOND_THE_PAPER = {"MODEL.ACFPN.AM.AFFINITY": "product", "MODEL.ACFPN.AM.STRENGTH": 1.0}


def encode_settings(settings: Mapping[str, Any]) -> Tensor:
    text = json.dumps(settings, sort_keys=True).encode()
    if len(text) > _BYTES:
        raise InputError(f"The settings take {len(text)} bytes; at most {_BYTES} can be stored.")
    return torch.tensor(list(text.ljust(_BYTES)), dtype=torch.uint8)


def decode_settings(encoded: Tensor) -> dict[str, Any]:
    settings = json.loads(bytes(encoded.to(torch.uint8).tolist()))
    has_context = any(key.startswith("MODEL.ACFPN.") for key in settings)
    return BEYOND_THE_PAPER | settings if has_context else settings


def check_settings(trained: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse weights that were trained under another value of a setting that both sides have."""
    conflicts = [key for key in trained if key in current and trained[key] != current[key]]
    if conflicts:
        lines = "".join(
            f"\n  {key} is {current[key]}, but the weights were trained with {trained[key]}"
            for key in conflicts
        )
        raise InputError(
            f"These weights don't fit the config:{lines}\n"
            "Use the weights' values. The config.yaml in their run's folder has them."
        )
