"""From the names in a label file to the image files."""

import filecmp
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, unquote_plus

from ..errors import InputError

# With cameras' formats that Pillow may not read, so that those are reported and not passed over.
_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|png|bmp|tiff?|webp|gif|avif|jp2|jxl|p[pgn]m"
    r"|hei[cf]|dng|cr[23]|nef|arw|raf|orf|rw2)$",
    re.IGNORECASE,
)
# Label Studio names a local file in a query, and puts a hash before the name of an upload.
_LABEL_STUDIO = re.compile(r"(?<=/)(\?d=|[0-9a-f]{8}-(?=[^/]+$))")
_SAMPLE = 50
_FROM_ELSEWHERE = re.compile(r"/|\.\./|[A-Za-z][A-Za-z0-9]*:/")
_WAY_OUT = "Name the folder with --train-images, --val-images, --images or image_root."


def is_image(name: str) -> bool:
    return bool(_IMAGE.search(name))


def common_folder(folders: Iterable[str]) -> Path:
    return Path(os.path.commonpath(list(folders)))


def image_path(root: str | Path, file_name: str) -> str:
    """Where ``file_name`` is under ``root``; the file may not exist.

    A path that starts on the labeller's machine is matched by its longest end that exists.
    """
    name = file_name.replace("\\", "/")
    path = os.path.join(root, name)
    if os.path.isfile(path):
        return os.path.normpath(path)
    spellings = [name, unquote(name), unquote_plus(name)]
    for spelling in dict.fromkeys(spellings + [_LABEL_STUDIO.sub("", one) for one in spellings]):
        parts = spelling.split("/")
        starts = range(len(parts)) if _FROM_ELSEWHERE.match(spelling) else [0]
        for start in starts:
            if found := _however_spelt(root, parts[start:]):
                return found
    return path


def _however_spelt(root: str | Path, parts: Sequence[str]) -> str | None:
    """Windows and macOS ignore case, and macOS stores an accent apart from its letter."""
    path = str(root)
    for part in parts:
        if not os.path.exists(os.path.join(path, part)):
            try:
                (part,) = _entries(path, os.stat(path).st_mtime_ns)[plain_name(part)]
            except (OSError, KeyError, ValueError):  # no such entry, or several
                return None
        path = os.path.join(path, part)
    return os.path.normpath(path) if os.path.isfile(path) else None


@lru_cache(maxsize=64)
def _entries(folder: str, changed_at: int) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for name in os.listdir(folder):
        entries.setdefault(plain_name(name), []).append(name)
    return entries


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def find_image_root(json_file: Path, file_names: Sequence[str]) -> Path:
    """The usual place that holds most of the images. A tie between different files is refused."""
    here, above = json_file.parent, json_file.parent.parent
    split = re.sub(r"^(instances|image_info|person_keypoints)_", "", json_file.stem)
    # COCO's test-dev2017 is a subset of the folder test2017.
    splits = dict.fromkeys([json_file.stem, split, split.replace("test-dev", "test")])
    inner = ["", "images", *splits, *(f"images/{name}" for name in splits)]
    places = list(dict.fromkeys(base / name for base in (here, above) for name in inner))

    sample = file_names[:: max(len(file_names) // _SAMPLE, 1)]
    paths = {place: [image_path(place, name) for name in sample] for place in places}
    found = {place: sum(map(os.path.isfile, paths[place])) for place in places}
    best = max(places, key=found.__getitem__)
    if not found[best]:
        raise InputError(
            f"{json_file}: its images, such as {sample[0]}, are not beside it, in images/ or in "
            f"{above / split}.\n  {_WAY_OUT}"
        )
    for rival in places:
        if found[rival] == found[best] and not all(map(_same_file, paths[best], paths[rival])):
            raise InputError(
                f"{json_file}: {best} and {rival} hold different images under its file names.\n"
                f"  {_WAY_OUT}"
            )
    return best


def _same_file(a: str, b: str) -> bool:
    if os.path.isfile(a) and os.path.isfile(b):
        return os.path.samefile(a, b) or filecmp.cmp(a, b, shallow=False)
    return os.path.isfile(a) == os.path.isfile(b)
