"""detectron2's defaults suit COCO. On other data, those that the user left alone follow it."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from detectron2.modeling import RetinaNet

from ..config import Draft, Origin
from ..data.catalog import is_benchmark, registered_dataset, training_classes
from ..data.splits import largest_image
from ..data.tiling import most_in_a_tile, tile_side
from ..modeling.detectors import is_a
from ..modeling.growing_limits import DETECTIONS, ROOM

_ROOM = ROOM | {key.replace("_TEST", "_TRAIN"): n for key, n in ROOM.items() if ".RPN." in key}
_FLIP, _FILTER = "INPUT.RANDOM_FLIP", "DATALOADER.FILTER_EMPTY_ANNOTATIONS"
_CONTRAST, _TRAINED_ON = "INPUT.KEEP_CONTRAST", "INPUT.TRAINED_ON"


def fit_training(draft: Draft, resumed: Mapping[str, Any] | None, has_recipe: bool) -> None:
    """
    Args:
        resumed: the settings of the run that goes on. It keeps what it was fitted to.
        has_recipe: the proposals have been fitted, more tightly than they would be here.
    """
    cfg = draft.cfg
    _note_largest_image(draft, resumed)
    if resumed:
        keys = [_FLIP, _FILTER, _CONTRAST, *_ROOM]
        _fit(draft, {key: resumed[key] for key in keys if key in resumed}, why="")
    elif not all(map(is_benchmark, cfg.DATASETS.TRAIN)):
        _fit(draft, {_CONTRAST: True}, why="")  # an old checkpoint's config has the old rule
        _fit(draft, {_FILTER: False}, "Images without objects teach the background")
        if len(training_classes(cfg)) > 1:
            _fit(draft, {_FLIP: "none"}, "One class may be another's mirror image")
        keys = [DETECTIONS] if has_recipe else list(_ROOM)
        fit_limits(draft, (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST), keys)
    draft.put({"DATASETS.FIT_DEFAULTS": False}, Origin.RUN)  # a stored config is final


def _note_largest_image(draft: Draft, resumed: Mapping[str, Any] | None) -> None:
    if tile := tile_side(draft.cfg):
        sides = [tile, tile]
    elif resumed and not resumed.get("INPUT.TILE"):
        sides = resumed.get(_TRAINED_ON, [])
    else:
        sides = sorted(largest_image(draft.cfg.DATASETS.TRAIN) or ())
    draft.put({_TRAINED_ON: sides}, Origin.RUN)


def fit_limits(draft: Draft, names: Iterable[str], keys: Container[str] = _ROOM) -> None:
    """Room for every object of the fullest image, among the proposals and the detections."""
    datasets = filter(None, (registered_dataset(n) for n in names if not is_benchmark(n)))
    boxes = ([one.box for one in photo.annotations] for data in datasets for photo in data.photos)
    most = max((most_in_a_tile(own, tile_side(draft.cfg)) for own in boxes), default=0)
    other_family = "MODEL.RPN." if is_a(draft.cfg, RetinaNet) else "MODEL.RETINANET."
    limits = {k: v for k, v in draft.values().items() if k in keys and other_family not in k}
    if most > min(limits.values()):
        raised = {key: max(limit, most * _ROOM[key]) for key, limit in limits.items()}
        _fit(draft, raised, f"For up to {most:,} objects in an image")


def _fit(draft: Draft, values: Mapping[str, Any], why: str) -> None:
    if draft.cfg.DATASETS.FIT_DEFAULTS:
        fixed = draft.cfg.TEST.FIXED_LIMITS
        unset = {k: v for k, v in values.items() if not (draft.is_chosen(k) or k in fixed)}
        draft.suggest(unset, why, up_to=Origin.RUN)
