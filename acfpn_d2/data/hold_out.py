"""``DATASETS.VAL_SPLIT``: validation images that are drawn from the training sets."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from ..errors import InputError
from .dataset import Dataset, Photo
from .embedded import lasting_name
from .findings import Findings
from .images import file_digest
from .joining import joined

# Roboflow exports an image's augmented versions under its name, each with another hash.
_ROBOFLOW = re.compile(r"(.+)\.rf\.[0-9A-Za-z]{20,}\.\w+$")
_TAIL = 4096  # bytes


@dataclass(frozen=True)
class _Image:
    key: str  # the same wherever its dataset lies
    photo: Photo
    classes: frozenset[str]


def hold_out(
    name: str, datasets: Sequence[Dataset], share: float, earlier: Collection[str] | None = None
) -> Dataset:
    """The held-out images as one set, with their keys in ``held_out``.

    Args:
        earlier: the keys of those that the run has held out so far. They stay the only ones.
    """
    groups = _copies_together(_images(datasets))
    if earlier is None:
        held = _draw(groups, share)
    else:
        keys = set(earlier)
        held = [group for group in groups if any(image.key in keys for image in group)]
    if not held and earlier is not None:
        raise InputError(
            f"The training data has none of the run's validation images, such as {min(earlier)}. "
            "Give the run's --train-data, or start a new run."
        )
    paths = {image.photo.path for group in held for image in group}
    # What is wrong in them has been told of the training sets.
    told: dict[str, Any] = {kind: Findings() for kind in ("warnings", "sizeless", "maskless")}
    parts = [
        replace(one, photos=[photo for photo in one.photos if photo.path in paths], **told)
        for one in datasets
    ]
    held_out = sorted(image.key for group in held for image in group)
    return replace(joined(Path(name), parts), held_out=held_out)


def _images(datasets: Sequence[Dataset]) -> list[_Image]:
    return [
        _Image(
            f"{number}/{os.path.relpath(lasting_name(photo.path), dataset.image_root)}",
            photo,
            frozenset(
                dataset.classes.names[one.class_index]
                for one in photo.annotations
                if one.trainable(masks=False)
            ),
        )
        for number, dataset in enumerate(datasets, 1)
        for photo in dataset.photos
    ]


def _draw(groups: list[list[_Image]], share: float) -> list[list[_Image]]:
    """First a group for each class, the rarest first. Every class stays in training too."""

    def rank(group: list[_Image]) -> bytes:  # by name, so that more data leaves most draws alone
        return min(sha256(os.fsencode(Path(one.key).stem)).digest() for one in group)

    groups = sorted(groups, key=rank)
    classes = [frozenset().union(*(image.classes for image in group)) for group in groups]
    left = Counter(name for names in classes for name in names)
    wanted = max(round(share * sum(map(len, groups))), 1)
    held: dict[int, list[_Image]] = {}
    seen: set[str] = set()

    def take(number: int) -> bool:
        if number in held or any(left[name] < 2 for name in classes[number]):
            return False
        held[number] = groups[number]
        left.subtract(classes[number])
        seen.update(classes[number])
        return True

    for name in sorted(left, key=lambda name: (left[name], name)):
        if name not in seen:
            any(take(number) for number, names in enumerate(classes) if name in names)
    count = sum(map(len, held.values()))
    for number, group in enumerate(groups):
        if count + len(group) / 2 < wanted and take(number):
            count += len(group)
    return list(held.values()) if seen else []


def _copies_together(images: list[_Image]) -> list[list[_Image]]:
    """Images with the same bytes, the same pixels or the same original are in one group."""

    def alike(numbers: Sequence[int], trait: Callable[[Photo], Hashable]) -> list[list[int]]:
        found = defaultdict(list)
        for number in numbers:
            found[trait(images[number].photo)].append(number)
        return [some for value, some in found.items() if value is not None and len(some) > 1]

    everything = range(len(images))
    # Only files that end alike are read whole.
    copies = [same for some in alike(everything, _ending) for same in alike(some, _content)]
    copies += alike(everything, lambda photo: photo.look) + alike(everything, _original)

    leaders = list(everything)

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    for first, *others in copies:
        for other in others:
            leaders[leader(other)] = leader(first)
    groups = defaultdict(list)
    for number, image in enumerate(images):
        groups[leader(number)].append(image)
    return list(groups.values())


def _ending(photo: Photo) -> tuple[int, int]:
    with open(photo.path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL, 0))
        return size, hash(file.read())


def _content(photo: Photo) -> bytes:
    return file_digest(photo.path)


def _original(photo: Photo) -> str | None:
    match = _ROBOFLOW.match(os.path.basename(photo.path))
    return match[1] if match else None
