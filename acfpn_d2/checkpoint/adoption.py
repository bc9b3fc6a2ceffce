"""Completing a config from trained weights, in order to score them or to predict with them."""

from collections.abc import Mapping
from typing import Any

from detectron2.modeling import RetinaNet

from ..config import Draft, Origin, default_config, flatten, roles
from ..config.roles import Use, role_of
from ..data.resize import training_scale
from ..errors import InputError
from ..modeling.detectors import head_key, is_a
from ..modeling.runnable import make_runnable
from ..modeling.timm_network import uses_timm
from .exported import can_use_gpu
from .weights import Weights

# Switches of detectron2's main branch that change what a model predicts.
_NEWER_SWITCHES = ["MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE"]


def adopt(draft: Draft, weights: Weights, typed: Mapping[str, Any], use: Use) -> None:
    """Apply the weights' settings and the typed ones. Each typed one takes effect or is refused."""
    stored, why = weights.settings, "The checkpoint has"
    if not weights.is_ours:
        _require_described_detector(draft, weights)
    declare_stored_keys(draft, weights)
    inherited = {key: value for key, value in stored.items() if role_of(key).inherited}
    unset = {key: value for key, value in inherited.items() if draft.origin(key) == Origin.DEFAULT}
    draft.put(unset, Origin.CHECKPOINT)
    draft.put_typed(typed)

    draft.require({key: value for key, value in inherited.items() if role_of(key).tied}, why)
    # A user's file may choose how the model is tested, but not what model it is.
    chosen_at_test = roles.having(inherited, roles.TEST_TIME, roles.METRIC)
    draft.suggest(chosen_at_test, why, up_to=Origin.CHECKPOINT)
    structure = {key: value for key, value in inherited.items() if key not in chosen_at_test}
    draft.suggest(structure, why, up_to=Origin.RUN)
    if not weights.is_ours:
        draft.require({head_key(draft.cfg, "NUM_CLASSES"): weights.class_count}, why)

    if weights.exported:
        _require_as_exported(draft, weights, typed)
    make_runnable(draft, stored, can_use_gpu(weights.exported) if weights.exported else None)
    _fit_size_to_tile(draft, stored)
    _require_effect(draft, weights, typed, use)


def _require_as_exported(draft: Draft, weights: Weights, typed: Mapping[str, Any]) -> None:
    """All but the threshold, the size and the tiles is fixed in the file's graph."""
    free = (head_key(draft.cfg, "SCORE_THRESH_TEST"), "MODEL.DEVICE", "MODEL.WEIGHTS")
    values, stored = draft.values(), weights.settings
    for key in stored.keys() & values.keys():
        in_graph = key.startswith(("MODEL.", "TEST.DETECTIONS", "TEST.FIXED", "TEST.AUG."))
        is_meant = key in typed or (role_of(key).use != Use.TRAINING and draft.is_chosen(key))
        if in_graph and key not in free and values[key] != stored[key] and is_meant:
            raise InputError(
                f"{key} {values[key]} would have no effect on {weights.source}, which was "
                f"exported with {stored[key]}. Give the checkpoint instead."
            )


def _fit_size_to_tile(draft: Draft, stored: Mapping[str, Any]) -> None:
    """For another tile than the run's: a model of tiles keeps its scale.

    Another model's tile is resized as a photo is, but shrunk no more than its training images were.
    """
    given, size = draft.cfg.INPUT, "INPUT.MIN_SIZE_TEST"
    is_set = draft.origin(size) == Origin.TYPED or stored.get(size) not in (
        None,
        given.MIN_SIZE_TEST,
    )
    if given.TILE in (0, trained := stored.get("INPUT.TILE", 0)) or is_set:
        return
    if trained:
        fitted = round(given.TILE * given.MIN_SIZE_TEST / trained)
    else:
        fitted = max(round(given.TILE * training_scale(draft.cfg)), given.MIN_SIZE_TEST)
    if given.MIN_SIZE_TEST:
        draft.suggest({size: fitted}, f"For tiles of {given.TILE}", up_to=Origin.RUN)


def declare_stored_keys(draft: Draft, weights: Weights) -> None:
    """Other people's keys come with the checkpoint. Their code doesn't."""
    for key in weights.settings.keys() - flatten(default_config()).keys():
        if key.startswith("MODEL.ACFPN.") or (key in _NEWER_SWITCHES and weights.settings[key]):
            raise InputError(f"{weights.source} needs {key}. Upgrade acfpn_d2 and detectron2.")
    draft.declare(weights.settings, Origin.CHECKPOINT)


def _require_described_detector(draft: Draft, weights: Weights) -> None:
    if weights.class_count is None:
        raise InputError(
            f"{weights.source} is no trained detector: its heads' weights are missing. Give a "
            "checkpoint, such as a run's model_final.pth."
        )
    if not draft.has_config:
        raise InputError(
            f"{weights.source} holds no config, so its model is unknown. Give the one that it was "
            "trained with: --config-file YAML, or config= in Python."
        )


def _require_effect(draft: Draft, weights: Weights, typed: Mapping[str, Any], use: Use) -> None:
    """The keys of the training command may stay, as long as they are true of these weights."""
    cfg, values = draft.cfg, draft.values()
    switches = {
        "MODEL.RETINANET.": is_a(cfg, RetinaNet),
        "MODEL.RPN.": not is_a(cfg, RetinaNet),
        "MODEL.ROI_": not is_a(cfg, RetinaNet),
        "MODEL.ROI_MASK_HEAD.": cfg.MODEL.MASK_ON,
        "MODEL.ROI_KEYPOINT_HEAD.": cfg.MODEL.KEYPOINT_ON,
        "MODEL.RESNETS.": not uses_timm(cfg),
        "TEST.AUG.M": cfg.TEST.AUG.ENABLED,
        "TEST.AUG.FLIP": cfg.TEST.AUG.ENABLED,
    }
    parts_off = tuple(prefix for prefix, on in switches.items() if not on)
    for key in typed:
        role, is_true = role_of(key), weights.settings.get(key) == values[key]
        may_be_true = is_true or key not in weights.settings
        if role.use == Use.TRAINING and not may_be_true:
            cause = "it bears on training alone"
        elif role.use == Use.SCORING < use:
            cause = "it bears on scoring alone, which is `acfpn eval` or `--eval-only`"
        elif key.startswith(parts_off) and not is_true:
            cause = "that part is not in this model, or is switched off"
        else:
            continue
        raise InputError(f"{key} {values[key]} would have no effect: {cause}. Leave it out.")
