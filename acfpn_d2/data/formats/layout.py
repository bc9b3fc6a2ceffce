"""How tools lay out a dataset's folder: its splits, and the images of its label files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import InputError
from ..locate import is_image, plain_name
from ..records import Records, Unusable

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}
IMAGE_FOLDERS = ("images", "JPEGImages", "Images", "img", "imgs", "image")
_GLANCE = 2**14  # bytes


def split_named(word: str) -> str:
    return _SPLITS.get(word.casefold(), "")


def by_split(folder: str, files: Iterable[str], names_too: bool = False) -> dict[str, list[str]]:
    """By the last split that a file's folders name, as ``valid`` or ``train2017`` does."""
    found: dict[str, list[str]] = {split: [] for split in ("train", "val", "test", "")}
    for file in files:
        inside = (file if names_too else os.path.dirname(file)).removeprefix(folder)
        named = [split for split in map(split_named, re.findall("[A-Za-z]+", inside)) if split]
        found[named[-1].replace("trainval", "train") if named else ""].append(file)
    return {split: own for split, own in found.items() if own}


def glance(file: str) -> bytes:
    """A file's start and its end, with UTF-16's Latin letters as ASCII."""
    try:
        with open(file, "rb") as stream:
            start = stream.read(_GLANCE)
            stream.seek(max(stream.seek(0, os.SEEK_END) - _GLANCE, len(start)))
            return (start + stream.read()).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror}.") from None


def some(folder: str | Path, files: Sequence[str]) -> str:
    names = ", ".join(os.path.relpath(file, folder) for file in files[:4])
    return names + (f" and {len(files) - 4:,} more" if len(files) > 4 else "")


def stem_of(file: str) -> str:
    """What a label file has in common with its image."""
    return plain_name(os.path.splitext(os.path.basename(file))[0])


class Images:
    """Finds the images of label files that are named after them."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._by_folder: dict[str, dict[str, list[str]]] = {}
        self._near: dict[str, list[str]] = {}

    def by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._by_folder:
            found = self._by_folder[folder] = defaultdict(list)
            for name in sorted(os.listdir(folder)):
                if is_image(name) and not name.startswith("."):
                    found[stem_of(name)].append(os.path.join(folder, name))
        return self._by_folder[folder]

    def folders_near(self, labels: str) -> list[str]:
        """Where the images of a folder of labels may be, the likeliest first."""
        if labels not in self._near:
            parts = Path(labels).parts
            ends = range(len(parts) - 1, max(len(parts) - 4, 0), -1)
            if root := self.records.image_root:
                places = [*(root.joinpath(*parts[i:]) for i in reversed(ends)), root]
            else:
                places = [Path(labels), *(Path(labels, name) for name in IMAGE_FOLDERS)]
                places += [
                    Path(*parts[:i], name, *rest)
                    for keeps_rest in (True, False)
                    for i in ends
                    for rest in [parts[i + 1 :] if keeps_rest else ()]
                    for name in IMAGE_FOLDERS
                ]
                places.append(Path(labels).parent)
            self._near[labels] = [str(one) for one in dict.fromkeys(places) if one.is_dir()]
        return self._near[labels]

    def of(self, label_file: str, named: str) -> str | None:
        """The image with the label file's own name, or else the one that it names."""
        name = named.replace("\\", "/").rpartition("/")[2]
        for stem in (stem_of(label_file), stem_of(name)):
            for folder in self.folders_near(os.path.dirname(label_file)):
                if found := self.by_stem(folder).get(stem):
                    exact = [
                        f for f in found if plain_name(os.path.basename(f)) == plain_name(name)
                    ]
                    if len(exact or found) > 1:
                        advice = "Rename or remove those that are not meant."
                        raise Unusable(f"fits several images: {some(folder, found)}", advice)
                    return (exact or found)[0]
        return None

    def warn_of_unlabelled(self) -> None:
        """Where a tool saves no file for an image, nobody may have looked at it."""
        used = {image["file_name"] for image in self.records.images}
        folders = sorted({os.path.dirname(file) for file in used})
        beside = (file for one in folders for files in self.by_stem(one).values() for file in files)
        if others := [file for file in beside if file not in used]:
            self.records.warnings.add(
                f"images without a label file are left out: {some(self.records.folder, others)}",
                "To teach an image as background, give it a label file with no objects.",
            )


NO_IMAGE = "Put each image beside its label file or in images/, or name the images' folder."
