"""detectron2's optimizer, with AdamW, slower parts and clipping by the whole model's norm."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from ..errors import InputError
from ..modeling.am import AttentionGate
from ..modeling.methods import Methods

_CLIP_TYPES = ("value", "norm", "full_model")


def check(cfg: CfgNode) -> None:
    solver = cfg.SOLVER
    if solver.OPTIMIZER.lower() not in ("sgd", "adamw"):
        raise InputError(f"SOLVER.OPTIMIZER is {solver.OPTIMIZER!r}, but must be SGD or AdamW.")
    for name in ("BACKBONE_MULTIPLIER", "GATE_MULTIPLIER"):
        if not solver[name] >= 0:
            raise InputError(f"SOLVER.{name} is {solver[name]}, below 0.")
    if (
        solver.CLIP_GRADIENTS.ENABLED
        and (kind := solver.CLIP_GRADIENTS.CLIP_TYPE) not in _CLIP_TYPES
    ):
        raise InputError(
            f"SOLVER.CLIP_GRADIENTS.CLIP_TYPE is {kind!r}, but must be one of {_CLIP_TYPES}."
        )


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver, groups = cfg.SOLVER, _groups(cfg, model)
    options = {"lr": solver.BASE_LR, "weight_decay": solver.WEIGHT_DECAY}
    kind: Any = torch.optim.SGD
    if is_adamw(cfg):
        kind, options["betas"] = torch.optim.AdamW, (solver.MOMENTUM, 0.999)
    else:
        options.update(momentum=solver.MOMENTUM, nesterov=solver.NESTEROV)

    clip = solver.CLIP_GRADIENTS
    if clip.ENABLED and clip.CLIP_TYPE == "full_model":
        optimizer, every = kind(groups, **options), list(model.parameters())

        def clip_all(*_: Any) -> None:
            nn.utils.clip_grad_norm_(every, clip.CLIP_VALUE, clip.NORM_TYPE, foreach=True)

        optimizer.register_step_pre_hook(clip_all)
    else:
        optimizer = maybe_add_gradient_clipping(cfg, kind)(groups, **options)

    # Not in the constructor: AMP's scaler would then leave the gradients scaled for the clipping.
    if Methods.parse(cfg.MODEL.get("SPEED_UPS", "auto")).use("fused_sgd", next(model.parameters())):
        for group in optimizer.param_groups:  # one pass over the parameters, not five
            group.update(fused=True, foreach=False)
    return optimizer


def is_adamw(cfg: CfgNode) -> bool:
    return cfg.SOLVER.get("OPTIMIZER", "SGD").lower() == "adamw"


def _groups(cfg: CfgNode, model: nn.Module) -> list[dict[str, Any]]:
    """detectron2's, each split into the rest, the pretrained network's part and the gates'."""
    solver = cfg.SOLVER
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    backbone: Any = model.backbone
    gates = nn.ModuleList(part for part in model.modules() if isinstance(part, AttentionGate))
    slower = [
        (solver.get("BACKBONE_MULTIPLIER", 1.0), getattr(backbone, "bottom_up", backbone)),
        (solver.get("GATE_MULTIPLIER", 1.0), gates),
    ]
    # A saved state goes by the parameters' order, so a factor of 1 must split nothing.
    slower = [(1.0, nn.Module()), *(pair for pair in slower if pair[0] != 1)]
    part_of = {one: number for number, (_, part) in enumerate(slower) for one in part.parameters()}
    parts = [
        {
            **group,
            "params": [one for one in group["params"] if part_of.get(one, 0) == number],
            "lr": group["lr"] * factor,
        }
        for group in groups
        for number, (factor, _) in enumerate(slower)
    ]
    return [part for part in parts if part["params"]]
