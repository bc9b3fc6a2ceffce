"""A weights file's content, and our own format for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..config import flatten
from ..data.catalog import Provenance, classes_of
from ..data.classes import Classes
from ..errors import InputError
from ..modeling.growing_limits import DETECTIONS
from ..modeling.settings import BEYOND_THE_PAPER, decode_settings

FORMAT_VERSION = 1


def checkpoint_content(model: nn.Module, cfg: CfgNode, classes: Classes) -> dict[str, Any]:
    """What every checkpoint of ours holds. A trainer adds its own entries."""
    state = model.state_dict()
    if broken := non_finite(state):
        raise FloatingPointError(f"{broken[0]} is not finite")
    return {
        "acfpn_format": FORMAT_VERSION,
        "model": state,
        "config": cfg.dump(),
        "class_names": list(classes.names),
        "class_ids": list(classes.ids) if classes.ids else None,
    }


def _with_newer_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """As they held for a checkpoint from before the release that added them."""
    fixed = [] if settings[DETECTIONS] == 100 else [DETECTIONS]
    solver = {"SOLVER.OPTIMIZER": "SGD", "SOLVER.BACKBONE_MULTIPLIER": 1.0, "SOLVER.MINUTES": 0.0}
    solver["SOLVER.GATE_MULTIPLIER"] = 1.0
    data: dict[str, Any] = {"INPUT.KEEP_CONTRAST": False, "DATASETS.VAL_SPLIT": 0.0}
    data |= {"INPUT.TILE": 0, "INPUT.TRAINED_ON": []}
    return {"TEST.FIXED_LIMITS": fixed, **BEYOND_THE_PAPER, **data, **solver, **settings}


def non_finite(state: Mapping[str, Tensor]) -> list[str]:
    return [key for key, tensor in state.items() if not torch.isfinite(tensor).all()]


@dataclass(frozen=True)
class Weights:
    """
    Attributes:
        source: ``MODEL.WEIGHTS`` as the user gave it.
        state: the tensors.
        settings: the settings that they are known to belong to, by dotted key.
        extras: the file's other entries.
        exported: the file, if a runtime must run it. There are no tensors then.
    """

    source: str
    state: dict[str, Tensor]
    settings: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    exported: Path | None = None

    @classmethod
    def of(cls, source: str, state: dict[str, Tensor], extras: dict[str, Any]) -> "Weights":
        """With the settings that the file records."""
        settings = {}
        if extras.get("acfpn_format", 0) > FORMAT_VERSION:
            raise InputError(f"{source} was saved by a newer acfpn_d2. Upgrade this one.")
        if "acfpn_format" in extras:
            settings = _with_newer_keys(flatten(yaml.safe_load(extras["config"])))
        elif "backbone.settings" in state:
            settings = decode_settings(state["backbone.settings"])
        return cls(source, state, settings, extras)

    @property
    def is_ours(self) -> bool:
        return "acfpn_format" in self.extras

    @property
    def steps_done(self) -> int:
        return self.extras.get("iteration", -1) + 1

    @property
    def seconds_spent(self) -> float:
        hooks = self.extras.get("trainer", {}).get("hooks", {})
        return hooks.get("KeepTime", {}).get("seconds", 0.0)

    @property
    def threshold(self) -> float | None:
        """That of the best F1 in its validation, if that could tell."""
        return self.extras.get("threshold") if self.is_ours else None

    @property
    def datasets(self) -> dict[str, Provenance]:
        return self.extras.get("datasets", {}) if self.is_ours else {}

    @property
    def classes(self) -> Classes:
        if not self.is_ours:
            return Classes()
        names, ids = tuple(self.extras["class_names"]), self.extras.get("class_ids")
        # Release 0.1 stored no ids, but COCO's are known.
        if (
            "class_ids" not in self.extras
            and names == (coco := classes_of("coco_2017_train")).names
        ):
            return coco
        return Classes(names, tuple(ids) if ids else None)

    @property
    def class_count(self) -> int | None:
        """As the last layer shows it. None: there are no trained heads."""
        for key, scores in self.state.items():
            if re.search(r"box_pred.*cls_score\.bias", key):
                return len(scores) - 1  # less the background
            if key == "head.cls_score.bias":  # RetinaNet: for each anchor, the classes and 4 deltas
                return 4 * len(scores) // len(self.state["head.bbox_pred.bias"])
        return None
