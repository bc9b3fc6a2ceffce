"""What goes to other people: a model's entries without its owner's paths, and a card."""

import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from .. import __version__
from ..checkpoint import Weights
from ..checkpoint.reading import SHARED
from ..checkpoint.weights import checkpoint_content
from ..config import assign, default_config, flatten, roles
from ..evaluation.analysis import TASK_NAMES
from ..inference import Predictor
from ..modeling.detectors import head_key
from ..modeling.timm_network import uses_timm
from ..paths import atomic_write

_PRIVATE = (roles.PLACE, roles.DATA, roles.SPLIT, roles.MACHINE)
_HALF_ERROR = 1e-3  # of a filter's norm. Rounding gives a third of that


def public_entries(predictor: Predictor, weights: Weights, with_recipe: bool) -> dict[str, Any]:
    """A checkpoint's, with the predictor's settings. Its threshold becomes the stored one."""
    cfg, defaults = predictor.cfg.clone(), flatten(default_config())
    if with_recipe:  # to fine-tune with
        assign(cfg, {k: v for k, v in weights.settings.items() if not roles.role_of(k).inherited})
        assign(cfg, {"SOLVER.MINUTES": 0.0, "SOLVER.SET_BY_BUDGET": []})
    key = head_key(cfg, "SCORE_THRESH_TEST")
    assign(cfg, {key: weights.settings.get(key, defaults[key])})
    for key, value in flatten(cfg).items():
        if roles.role_of(key) in _PRIVATE:
            assign(cfg, {key: defaults.get(key, type(value)())})
        elif not key.endswith("_NAMES"):
            assign(cfg, {key: _without_folders(value)})
    content = checkpoint_content(predictor.model, cfg, predictor.classes)
    return content | {"threshold": predictor.threshold}


def _without_folders(value: Any) -> Any:
    """Other people's keys may name files too."""
    if isinstance(value, list):
        return list(map(_without_folders, value))
    is_path = isinstance(value, str) and value.startswith(("/", "~"))
    return os.path.basename(value) if is_path else value


def card_path(output: Path) -> Path:
    """The hub shows a README.md. One that is there already stays."""
    readme = output.with_name("README.md")
    return output.with_suffix(".md") if readme.exists() else readme


def write_shared(predictor: Predictor, weights: Weights, files: list[Path]) -> None:
    output, card = files
    content = public_entries(predictor, weights, with_recipe=True)
    content["model"] = {name: _halved(tensor) for name, tensor in content["model"].items()}
    tested = roles.having(flatten(predictor.cfg), roles.TEST_TIME)
    del tested[head_key(predictor.cfg, "SCORE_THRESH_TEST")]
    if all(weights.settings.get(key, value) == value for key, value in tested.items()):
        content["scores"] = weights.extras.get("scores") if weights.is_ours else None
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(card) as text, atomic_write(output) as file:
        text.write(_card(predictor, content.get("scores") or {}, output.name).encode())
        torch.save(content, file)


def _halved(tensor: Tensor) -> Tensor:
    """Unless 16 bits can't hold it, as with the tiny filters that a norm scales up again."""
    if tensor.dtype != torch.float32 or tensor.ndim < 2:
        return tensor
    rows, half = tensor.flatten(1), tensor.half()
    errors = (half.flatten(1).float() - rows).norm(dim=1)
    fits = errors <= _HALF_ERROR * rows.norm(dim=1).clamp(min=1e-3 * rows.norm(dim=1).median())
    return half if fits.all() else tensor


def _card(predictor: Predictor, scores: dict[str, Any], file_name: str) -> str:
    cfg = predictor.cfg
    outputs = ["boxes", *["masks"] * cfg.MODEL.MASK_ON, *["keypoints"] * cfg.MODEL.KEYPOINT_ON]
    tiles = f", in tiles of {cfg.INPUT.TILE}" if cfg.INPUT.TILE else ""
    source = "hf://OWNER/NAME" + ("" if file_name == SHARED else f"/{file_name}")
    lines = [
        "---",
        "library_name: acfpn_d2",
        f"pipeline_tag: {'image-segmentation' if cfg.MODEL.MASK_ON else 'object-detection'}",
        "tags: [detectron2]",
        "---",
        "",
        f"# A detector of {' and '.join(outputs)}",
        "",
        f"It has {_network(cfg)} under `{cfg.MODEL.BACKBONE.NAME}`, and works at a size of "
        f"{cfg.INPUT.MIN_SIZE_TEST} pixels{tiles}. Its threshold is {predictor.threshold}. "
        f"acfpn_d2 {__version__} wrote it.",
        "",
        "```sh",
        f"acfpn predict {source} photos/ --output results",
        "```",
        "",
        "## Classes and scores",
        "",
    ]
    tasks = scores.get("tasks", {})
    if tasks:
        lines += [f"COCO's AP on the run's {scores['images']:,} validation images.", ""]
    else:
        lines += ["The checkpoint holds no scores for these settings. `acfpn eval` gives them.", ""]
    rows = [["class", *(TASK_NAMES[task] for task in tasks)], ["---", *["--:"] * len(tasks)]]
    keyed = [(_as_text(name), f"AP-{name}") for name in predictor.class_names]
    for title, key in [("**all**", "AP")] * bool(tasks) + keyed:
        # detectron2 gives no class's own score where there is only one.
        values = (
            own.get(key, own["AP"] if len(keyed) == 1 else math.nan) for own in tasks.values()
        )
        rows.append([title, *("" if math.isnan(x) else f"{x:.1f}" for x in values)])
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows), ""])


def _network(cfg: CfgNode) -> str:
    return f"`{cfg.MODEL.TIMM.NAME}`" if uses_timm(cfg) else f"a ResNet-{cfg.MODEL.RESNETS.DEPTH}"


def _as_text(name: str) -> str:
    """In Markdown, a backslash makes any punctuation plain."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(name.splitlines()))
