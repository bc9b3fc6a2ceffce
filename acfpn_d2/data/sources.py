"""From the name of a file or a folder, in any format, to a checked dataset.

A name may end in choices: ``data.yaml#val``, ``export#voc#train``.
"""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..limits import without_cycle_collection
from ..paths import absolute
from .checks import checked_dataset
from .dataset import Dataset
from .formats import FORMATS, find_parts
from .formats.layout import split_named
from .joining import joined
from .records import Parts, Reader, Records

_MARK = "#"
_Name = str | os.PathLike[str]


def read_dataset(
    data: _Name, image_root: _Name | None = None, *, masks: bool = False, decode: bool | None = None
) -> Dataset:
    """Read and check labels and their images. Of data with splits, all unless one is named.

    Args:
        image_root: the images' folder. By default it is found from the labels' place.
        masks: objects need masks.
        decode: decode every image, to find damage. By default only a small set's are.

    Raises:
        InputError: with every problem found.
    """
    source, root = absolute(data), absolute(image_root) if image_root else None
    path, parts, split = _open(source)
    if root and not root.is_dir():
        raise InputError(f"{source}: its image folder, {root}, does not exist.")

    def read(reader: Reader, name: Path) -> Dataset:
        reader(records := Records(name, path if path.is_dir() else path.parent, root))
        return checked_dataset(records, masks, decode)

    chosen = {split: parts[split]} if split else {k: v for k, v in parts.items() if k != "trainval"}
    with without_cycle_collection():
        datasets = [
            read(reader, Path(with_split(source, name)) if name and len(chosen) > 1 else source)
            for name, readers in chosen.items()
            for reader in readers
        ]
        dataset = joined(source, datasets)
    if split == "train" and "" in parts:
        dataset.warnings.add(
            "some labels are in none of the splits, and are left out",
            "Add them to a split, if they are meant to be used.",
        )
    return dataset if root is None else replace(dataset, given_root=root)


def splits_of(data: _Name) -> list[str]:
    """The splits that are left to choose from: ``train`` and others, or none."""
    try:
        _, parts, split = _open(absolute(data))
    except InputError:  # reading it will tell
        return []
    names: list[str] = [name for name in ("train", "val", "test") if name in parts]
    return names if not split and "train" in names and len(names) > 1 else []


def with_split(data: _Name, split: str) -> str:
    return f"{data}{_MARK}{split}"


def path_and_choices(data: _Name) -> tuple[Path, list[str]]:
    """A file's own name may have the mark too, so the longest start that exists is the path."""
    name, choices = str(absolute(data)), list[str]()
    while not os.path.exists(name) and _MARK in os.path.basename(name):
        name, _, choice = name.rpartition(_MARK)
        choices.insert(0, choice)
    return (Path(name), choices) if os.path.exists(name) else (absolute(data), [])


def _open(source: Path) -> tuple[Path, Parts, str]:
    path, choices = path_and_choices(source)
    splits = [split for split in map(split_named, choices) if split]
    kinds = [choice for choice in choices if choice in FORMATS]
    others = [choice for choice in choices if not split_named(choice) and choice not in FORMATS]
    if max(map(len, (splits, kinds, others))) > 1:
        raise InputError(f"{source} ends in several choices of one kind. Give one.")
    parts = find_parts(path, "".join(kinds), "".join(others))
    if splits and splits[0] not in parts:
        known = ", ".join(filter(None, parts)) or "none"
        raise InputError(f"{path} has no split {splits[0]!r}. Its splits are: {known}.")
    return path, parts, "".join(splits)
