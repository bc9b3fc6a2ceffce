"""Which training images are validation images too."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable

from detectron2.config import CfgNode

from .catalog import is_benchmark, registered_dataset
from .dataset import Photo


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
    scored = _photos(name for name in test_sets if name not in cfg.DATASETS.TRAIN)
    trained = {photo.path: photo for photo in _photos(cfg.DATASETS.TRAIN)}
    looks, by_size = {photo.look for photo in scored} - {None}, defaultdict(list)
    for photo in scored:
        by_size[os.path.getsize(photo.path)].append(photo.path)

    def is_scored(photo: Photo) -> bool:
        twins = by_size.get(os.path.getsize(photo.path), ()) if by_size else ()
        return photo.look in looks or any(filecmp.cmp(photo.path, t, shallow=False) for t in twins)

    return {path for path, photo in trained.items() if is_scored(photo)}, len(trained)


def _photos(names: Iterable[str]) -> list[Photo]:
    datasets = (registered_dataset(name) for name in names if not is_benchmark(name))
    return [photo for dataset in datasets if dataset for photo in dataset.photos]
