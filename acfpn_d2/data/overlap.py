"""Which training images are validation images too."""

import os
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from .catalog import HELD_OUT, is_benchmark, registered_dataset
from .images import file_digest


def held_out_images(cfg: CfgNode) -> set[str]:
    dataset = registered_dataset(HELD_OUT) if HELD_OUT in cfg.DATASETS.TEST else None
    return {photo.path for photo in dataset.photos} if dataset else set()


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
    scored = _looks(name for name in test_sets if name not in (*cfg.DATASETS.TRAIN, HELD_OUT))
    if not scored:
        return set(), 0
    trained, looks = _looks(cfg.DATASETS.TRAIN), set(scored.values()) - {None}
    # Only files of a size that both sides have are read, and each once: BMPs all have one size.
    sizes = {path: os.path.getsize(path) for path in (*scored, *trained)}
    common = {sizes[path] for path in scored} & {sizes[path] for path in trained}
    digests = {path: file_digest(path) for path, size in sizes.items() if size in common}
    contents = {digests[path] for path in scored if path in digests}
    shared = {path for path in trained if trained[path] in looks or digests.get(path) in contents}
    return shared, len(trained)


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
