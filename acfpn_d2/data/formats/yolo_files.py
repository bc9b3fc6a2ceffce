"""The files around YOLO's labels: ``data.yaml``, lists of classes, and lists of images."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ...errors import InputError
from ...paths import walk_files
from ..locate import image_path, is_image
from ..records import Record, Records
from .layout import glance, some, split_named

_CLASS_LIST = re.compile(r"classes\.txt|.+\.names|_darknet\.labels", re.IGNORECASE)


@dataclass(frozen=True)
class Description:
    """What ``data.yaml`` or a list of classes says.

    Attributes:
        keypoint_shape: the number of an object's points, and of each point's numbers.
        keypoint_fields: those of a COCO category.
    """

    file: Path
    names: dict[Any, str]
    content: Record = field(default_factory=dict)
    keypoint_shape: tuple[int, int] = (0, 0)
    keypoint_fields: Record = field(default_factory=dict)

    def entries(self) -> dict[str, list[Path]]:
        """Each split's folders and lists of images."""
        given = {split_named(key): value for key, value in self.content.items() if value}
        found: dict[str, list[Path]] = {}
        for split in ("train", "val", "test"):
            value = given.get(split, [])
            places = [
                self._place(str(one)) for one in (value if isinstance(value, list) else [value])
            ]
            # Exports name a test split that they lack, and small sets validate on the training set.
            is_absent = split == "test" and not any(map(Path.exists, places))
            if places and not is_absent and places not in found.values():
                found[split] = places
        return found

    def _place(self, entry: str) -> Path:
        """As written, or else by its longest end beside this file: sets are moved."""
        here, entry = self.file.parent, entry.replace("\\", "/")
        written = here / str(self.content.get("path") or "").replace("\\", "/") / entry
        names = [name for name in written.parts[1:] if name != ".."]
        ends = [here.joinpath(*names[i:]) for i in range(len(names))]
        # Roboflow writes ../train/images for its own train/images.
        inside = [here / entry.removeprefix("../")] if entry.startswith("../") else []
        tail = Path(entry).parts[-2:]
        places = [*inside, written, *(end for end in ends if end.parts[-len(tail) :] == tail)]
        return Path(os.path.normpath(next((one for one in places if one.exists()), written)))


def lists_classes(file: Path) -> bool:
    return bool(_CLASS_LIST.fullmatch(file.name)) or file.suffix == ".data"


def lists_images(file: Path) -> bool:
    return is_image(glance(str(file)).strip().partition(b"\n")[0].strip().decode("latin-1"))


def is_data_yaml(file: str) -> bool:
    is_yaml = file.lower().endswith((".yaml", ".yml"))
    return is_yaml and bool(re.search(rb"(?m)^\W{0,3}(names|nc)\W?\s*:", glance(file)))


def all_files(path: Path, files: Sequence[str]) -> Sequence[str]:
    """A YAML file that names no splits stands for its folder."""
    return list(walk_files(str(path.parent))) if list(files) == [str(path)] else files


def data_yaml(path: Path, files: Sequence[str]) -> Description | None:
    if path.is_file():
        return _from_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else None
    found = list(filter(is_data_yaml, files))
    top = [file for file in found if file.count(os.sep) == min(f.count(os.sep) for f in found)]
    if len(top) > 1:
        raise InputError(f"{path} holds several datasets: {some(path, top)}. Give one of them.")
    return _from_yaml(Path(top[0])) if top else None


def description_near(records: Records, labels: str) -> Description:
    """That of the nearest folder that has one, from the labels' up."""
    if records.source.is_file() and _CLASS_LIST.fullmatch(records.source.name):
        return _from_list(records, records.source)
    for folder in (Path(labels), *Path(labels).parents[:3]):
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        found = [_from_list(records, folder / n) for n in names if _CLASS_LIST.fullmatch(n)]
        found += [_from_yaml(folder / n) for n in names if is_data_yaml(os.path.join(folder, n))]
        if any(one.names != found[0].names for one in found):
            files = some(folder, [str(one.file) for one in found])
            raise InputError(f"{folder} has lists of classes that differ: {files}. Give one.")
        if found:
            return found[-1]
    raise InputError(
        f"{labels} holds YOLO labels, but nothing names their classes. Put a classes.txt beside "
        "them, with a name on each line."
    )


def _from_list(records: Records, file: Path) -> Description:
    try:
        lines = records.text_of(str(file)).rstrip().splitlines()
    except UnicodeError:
        raise InputError(f"{file} is not in UTF-8 or UTF-16. Save it as UTF-8.") from None
    places = [f"line {number}" for number in range(1, len(lines) + 1)]
    return Description(file, _distinct(file, dict(enumerate(lines)), places))


def _distinct(file: Path, names: dict[int, Any], places: Sequence[str]) -> dict[Any, str]:
    first: dict[str, str] = {}
    for place, name in zip(places, names.values(), strict=True):
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{file}: {place} has no name. Classes are numbered by their order.")
        if first.setdefault(name.strip(), place) != place:
            raise InputError(
                f"{file}: {first[name.strip()]} and {place} are both {name!r}. Classes are matched "
                "by name, so give each a name of its own."
            )
    return {number: name.strip() for number, name in names.items()}


def _from_yaml(file: Path) -> Description:
    try:
        # As text: a class may be named no, null or 007.
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{file} is not valid YAML in UTF-8: {error}") from None
    if not isinstance(content, dict) or not (content.get("names") or content.get("nc")):
        raise InputError(f"{file} has no `names`, as a YOLO set's data.yaml has.")
    content = {key: value for key, value in content.items() if value not in ("null", "~")}
    try:
        given = content.get("names") or list(map(str, range(int(content["nc"]))))
        pairs = given.items() if isinstance(given, dict) else enumerate(list.copy(given))
        names = dict(sorted((int(number), name) for number, name in pairs))
        count, depth = map(int, content.get("kpt_shape", (0, 3)))
        if int(content.get("nc") or len(names)) != len(names):
            raise ValueError(f"nc is {content['nc']}, but there are {len(names)} names")
        if depth not in (2, 3):
            raise ValueError("a keypoint has 2 or 3 numbers")
        fields = _keypoint_fields(content, count) if count else {}
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{file} has unusable `names`, `nc` or keypoints: {error}.") from None
    names = _distinct(file, names, [f"class {number}" for number in names])
    return Description(file, names, content, (count, depth), fields)


def _keypoint_fields(content: Record, count: int) -> Record:
    names = next(iter(content.get("kpt_names", {}).values()), None)
    fields = {"keypoints": names or [str(number) for number in range(1, count + 1)]}
    if "flip_idx" in content:
        partners = enumerate(map(int, content["flip_idx"]))
        # Exports write each point as its own partner when nobody said otherwise.
        if pairs := [[one, other] for one, other in partners if one < other]:
            fields["flip_pairs"] = pairs
    return fields | ({"sigmas": content["kpt_oks_sigmas"]} if "kpt_oks_sigmas" in content else {})


def images_of(records: Records, entries: Sequence[Path]) -> list[str]:
    """Those that are named, in each folder at any depth, or on each list's lines."""
    found: list[str] = []
    for entry in entries:
        with records.reading(records.place(str(entry))):
            if entry.is_dir() or is_image(entry.name):
                found += (
                    filter(is_image, walk_files(str(entry))) if entry.is_dir() else [str(entry)]
                )
                continue
            for where, line in records.lines_of(str(entry)):
                # The slash lets a path from another working folder be matched by its end.
                places = (
                    image_path(records.image_root or entry.parent, s + line) for s in ("", "/")
                )
                if image := next(filter(os.path.isfile, places), None):
                    found.append(image)
                else:
                    advice = (
                        "Each line is an image's path. Put the image there, or remove the line."
                    )
                    records.problems.add(f"{where} lists {line!r}, which is not there", advice)
    return list(dict.fromkeys(found))
