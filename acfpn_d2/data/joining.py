"""Several datasets as one, with their classes joined by name."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from hashlib import sha256
from pathlib import Path

from ..errors import InputError
from . import keypoints
from .classes import Classes
from .dataset import Dataset, Photo
from .locate import common_folder


def joined(source: Path, datasets: Sequence[Dataset]) -> Dataset:
    """The images are numbered anew. One that several have counts once, if its labels agree."""
    if len(datasets) == 1:
        return replace(datasets[0], source=source)
    whole = Dataset(
        source,
        sha256(" ".join(one.digest for one in datasets).encode()).hexdigest(),
        common_folder([str(one.image_root) for one in datasets]),
        classes=reduce(Classes.joined, (one.classes for one in datasets)),
        keypoints=next(filter(None, (one.keypoints for one in datasets)), None),
    )
    by_path: dict[str, Photo] = {}
    for dataset in datasets:
        indices = [whole.classes.names.index(name) for name in dataset.classes.names]
        for photo in dataset.photos:
            objects = [replace(a, class_index=indices[a.class_index]) for a in photo.annotations]
            renumbered = replace(photo, id=len(by_path) + 1, annotations=objects)
            if by_path.setdefault(photo.path, renumbered).annotations != objects:
                raise InputError(
                    f"{photo.path} has other labels in {dataset.source} than in an earlier set. "
                    "Each would teach the other's objects as background. Keep one of them."
                )
        for kind in ("warnings", "sizeless", "maskless", "bad_keypoints"):
            getattr(whole, kind).extend(getattr(dataset, kind))
        if dataset.keypoints and dataset.keypoints.names != whole.keypoint_names:
            finding = f"{dataset.source.name} has other keypoints than an earlier set"
            whole.bad_keypoints.add(finding, keypoints.ADVICE)
    whole.photos = list(by_path.values())
    return whole
