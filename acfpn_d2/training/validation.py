"""Which data a run trains on and is scored on: the data's own splits, or a held-out share."""

import logging
import os
from collections.abc import Container, Mapping

from detectron2.data import DatasetCatalog

from ..config import Draft, Origin
from ..data import splits
from ..data.catalog import HELD_OUT, Provenance, register, registered_dataset
from ..data.sources import path_and_choices, splits_of, with_split
from ..data.summary import headline
from ..errors import InputError
from ..paths import absolute

logger = logging.getLogger(__name__)

TRAIN, TEST, SHARE = "DATASETS.TRAIN", "DATASETS.TEST", "DATASETS.VAL_SPLIT"
_DEFAULT_SHARE = 0.2
_TOO_FEW_TO_SPARE = 4  # images


def open_data(draft: Draft, train: bool, earlier: Mapping[str, Provenance]) -> list[str]:
    """``splits.open_datasets``, once the config names exactly what is to be read."""
    own_validation = _name_splits(draft, earlier)
    if own_validation:
        draft.suggest({SHARE: 0.0}, why="", up_to=Origin.CHECKPOINT)
    _settle_share(draft)
    cfg = draft.cfg
    if own_validation and not cfg.DATASETS.TEST and draft.origin(TEST) != Origin.TYPED:
        images = cfg.DATASETS.TEST_IMAGES or cfg.DATASETS.TRAIN_IMAGES
        draft.put({TEST: own_validation, "DATASETS.TEST_IMAGES": images}, Origin.RUN)
    names = splits.open_datasets(cfg, train, earlier)
    if HELD_OUT in names and (held := registered_dataset(HELD_OUT)):
        if not held.photos:
            raise InputError(
                f"{SHARE} is {cfg.DATASETS.VAL_SPLIT}, but no image can be held out: every class "
                "must stay in training. Give --val-data, or --val-split 0."
            )
        logger.info(headline(held))
    return names


def hold_out_by_default(draft: Draft) -> list[str]:
    """For a run with no config and no validation data. Returns the names that it adds."""
    cfg = draft.cfg
    datasets = list(map(registered_dataset, cfg.DATASETS.TRAIN))
    if cfg.DATASETS.TEST or Origin.TYPED in map(draft.origin, (TEST, SHARE)) or None in datasets:
        return []
    if sum(len(one.photos) for one in datasets if one) <= _TOO_FEW_TO_SPARE:
        return []
    if not (held := splits.draw_held_out(cfg, _DEFAULT_SHARE)).photos:
        return []
    register(HELD_OUT, held)
    draft.put({TEST: [HELD_OUT], SHARE: _DEFAULT_SHARE}, Origin.RUN)
    logger.info(f"{headline(held)}\n  They are for validation. --val-split 0 trains on them too.")
    return [HELD_OUT]


def _name_splits(draft: Draft, earlier: Container[str]) -> list[str]:
    """Data with splits stands for the one that its role asks for.

    Returns:
        The training data's own validation splits.
    """
    own_validation = []
    for key in (TRAIN, TEST):
        given, names = draft.values()[key], []
        for name in (name if name in earlier else _as_path(name) for name in given):
            if known := splits.is_file_name(name) and splits_of(name):
                validation = with_split(name, known[1])  # val, or else test
                own_validation += [validation] if key == TRAIN else []
                name = with_split(name, "train") if key == TRAIN else validation
            names.append(name)
        if names != given:
            draft.put({key: list(dict.fromkeys(names))}, draft.origin(key))
    return own_validation


def _as_path(name: str) -> str:
    """A config may name a file or a folder from the working folder."""
    is_known = name == HELD_OUT or name in DatasetCatalog or splits.is_file_name(name)
    return (
        str(absolute(name)) if not is_known and os.path.exists(path_and_choices(name)[0]) else name
    )


def _settle_share(draft: Draft) -> None:
    """Of a share and a validation set, the one that is more surely meant holds."""
    share, names = draft.cfg.DATASETS.VAL_SPLIT, list(draft.cfg.DATASETS.TEST)
    if not 0 <= share < 1:
        raise InputError(f"{SHARE} (--val-split) is {share}, but must be at least 0 and under 1.")
    others = [name for name in names if name != HELD_OUT]
    if share and others and draft.origin(SHARE) == draft.origin(TEST):
        raise InputError(
            f"--val-split ({SHARE}) and --val-data ({TEST}) both give validation data. Give one."
        )
    if share and others and draft.origin(SHARE) < draft.origin(TEST):
        draft.put({SHARE: 0.0}, draft.origin(TEST))
    elif (wanted := [HELD_OUT] if share else others) != names:
        draft.put({TEST: wanted, "DATASETS.TEST_IMAGES": ""}, max(draft.origin(SHARE), Origin.RUN))
