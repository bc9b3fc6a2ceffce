"""Which training images are validation images too."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from .catalog import is_benchmark, registered_dataset


def leaked_images(cfg: CfgNode) -> set[str]:
    """The training images to leave out. None, if the model is to be scored on its training set."""
    shared, total = _shared(cfg, cfg.DATASETS.TEST)
    if len(shared) == total:  # some of the test sets are the training set: the others still count
        others = [name for name in cfg.DATASETS.TEST if not is_training_set(cfg, name)]
        shared, total = _shared(cfg, others)
    return shared if len(shared) < total else set()


def is_training_set(cfg: CfgNode, name: str) -> bool:
    """Whether a test set is one of the training sets, or holds every training image."""
    shared, total = _shared(cfg, [name])
    return name in cfg.DATASETS.TRAIN or 0 < len(shared) == total


def _shared(cfg: CfgNode, test_sets: Iterable[str]) -> tuple[set[str], int]:
    """The training images that have a copy in those sets, and the number of all training images."""
    scored = _looks(name for name in test_sets if name not in cfg.DATASETS.TRAIN)
    if not scored:
        return set(), 0
    trained, by_size = _looks(cfg.DATASETS.TRAIN), defaultdict(list)
    looks = set(scored.values()) - {None}
    for path in scored:
        by_size[os.path.getsize(path)].append(path)

    def is_scored(path: str) -> bool:
        twins = by_size.get(os.path.getsize(path), ())
        return trained[path] in looks or any(filecmp.cmp(path, t, shallow=False) for t in twins)

    return set(filter(is_scored, trained)), len(trained)


def _looks(names: Iterable[str]) -> dict[str, int | None]:
    """The sets' image files, each with a hash of its pixels if our reader has made one."""
    looks: dict[str, int | None] = {}
    for name in (name for name in names if name in DatasetCatalog and not is_benchmark(name)):
        if dataset := registered_dataset(name):
            looks.update((photo.path, photo.look) for photo in dataset.photos)
        else:
            looks.update(dict.fromkeys(_local_files(DatasetCatalog[name])))
    return looks


@lru_cache(maxsize=8)
def _local_files(load: Callable[[], Any]) -> list[str]:
    records = load()
    paths = [one.get("file_name", "") for one in records] if isinstance(records, list) else []
    return list(filter(os.path.isfile, paths))
