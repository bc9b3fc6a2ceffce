"""Which format a file or a folder has, and which of its labels are in which split."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from ...errors import InputError
from ...paths import walk_files
from ..locate import is_image
from ..records import Parts
from . import coco, cvat, label_studio, labelme, via, voc, yolo
from .layout import by_split, glance, some

FORMATS = ("coco", "yolo", "voc", "labelme", "via", "cvat", "label-studio")
_MARKS = {  # the first that is found at a file's start or its end holds
    ".json": {
        "coco": rb'(?s)^\s*\{(?=.*"(file_name|image_id)")'
        rb'.*"(images|annotations|categories)"\s*:\s*\[',
        "via": rb'"(shape_attributes|file_attributes|_via_settings|regions)"\s*:',
        "labelme": rb'"imagePath"\s*:|"shapes"\s*:\s*\[',
        "label-studio": rb'(?s)^\W*\[.*"(original_width|completed_by|annotation_id)"\s*:',
    },
    ".xml": {"cvat": rb"<annotations[\s>]", "voc": rb"<annotation[\s>]"},
    ".csv": {"via": rb"(?i)region_shape_attributes"},
}
_WHAT_IS_READ = "COCO, YOLO, Pascal VOC, LabelMe, VIA, CVAT or Label Studio"


def find_parts(path: Path, kind: str = "", attribute: str = "") -> Parts:
    """
    Args:
        kind: the format to read, of a folder that has several.
        attribute: the one that has VIA's classes.
    """
    if path.is_dir():
        folder, files = str(path), list(walk_files(str(path), _refuse_unreadable))
        found = _label_files(files)
        if not found and (labels := yolo.label_folder(folder)) != folder:  # it has YOLO's images
            return find_parts(Path(labels), kind, attribute)
    else:
        folder, files = _folder_and_files(path)
        found = {_kind_of_file(path): files if path.suffix.lower() == ".txt" else [str(path)]}
    if not (kinds := [one for one in found if one == kind or not kind]):
        others = [file for file in files if os.path.splitext(file)[1].lower() in _MARKS]
        tried = f" These are damaged, or of another: {some(folder, others)}." if others else ""
        raise InputError(f"{path} holds no labels in the format of {kind or _WHAT_IS_READ}.{tried}")
    if len(kinds) > 1:
        examples = ", ".join(f"{one} ({os.path.relpath(found[one][0], folder)})" for one in kinds)
        raise InputError(
            f"{path} holds labels in several formats: {examples}.\n  Give the file or the folder "
            f"that you mean, or add the format to the name: {path}#{kinds[0]}"
        )
    (kind,) = kinds
    if attribute and kind != "via":
        raise InputError(f"{path}#{attribute}: {attribute!r} is neither a split nor a format.")

    if kind == "yolo":
        return yolo.parts(path, files)
    if kind == "voc":
        return voc.parts(path, found[kind], files)
    if kind == "labelme":
        splits = by_split(folder, found[kind])
        return {split: [partial(labelme.read, files=own)] for split, own in splits.items()}
    readers: dict[str, Callable[..., None]] = {
        "coco": coco.read,
        "via": partial(via.read, attribute=attribute),
        "cvat": cvat.read,
        "label-studio": label_studio.read,
    }
    read = readers[kind]
    if len(found[kind]) == 1:
        file = found[kind][0]
        return (kind == "cvat" and cvat.subsets(file)) or {"": [partial(read, file=file)]}
    splits = by_split(folder, found[kind], names_too=True)
    for rivals in splits.values():
        if len(rivals) > 1:
            raise InputError(
                f"{path} holds several label files: {some(folder, rivals)}.\n"
                "  Give those that you mean, each by itself."
            )
    return {split: [partial(read, file=file)] for split, (file,) in splits.items()}


def has_labels(folder: Path) -> bool:
    files = list(walk_files(str(folder), _refuse_unreadable))
    beside = yolo.label_folder(str(folder))
    return bool(_label_files(files)) or (beside != str(folder) and has_labels(Path(beside)))


def _refuse_unreadable(error: OSError) -> None:
    raise InputError(f"{error.filename} can't be read: {error.strerror}.")


def _marked_kind(file: str) -> str | None:
    marks = _MARKS.get(os.path.splitext(file)[1].lower(), {})
    ends = glance(file) if marks else b""
    return next((kind for kind, mark in marks.items() if re.search(mark, ends)), None)


def _label_files(files: list[str]) -> dict[str, list[str]]:
    found, unknown = defaultdict(list), []
    for file in files:
        if kind := _marked_kind(file):
            found[kind].append(file)
        elif file.lower().endswith((".json", ".xml")):
            unknown.append(file)
    # An image's label file that is empty or cut short must be reported, not passed over.
    if unknown:
        pictured = set(_stems(filter(is_image, files)))
        for file, stem in zip(unknown, _stems(unknown), strict=True):
            kind = "voc" if file.lower().endswith(".xml") else "labelme"
            if kind in found and stem in pictured:
                found[kind].append(file)
    if examples := yolo.signs(files):
        found["yolo"] = examples
    return {kind: sorted(own) for kind, own in found.items()}


def _stems(files: Iterable[str]) -> list[str]:
    return [os.path.splitext(os.path.basename(file))[0] for file in files]


def _folder_and_files(file: Path) -> tuple[str, list[str]]:
    """A file that only lists classes stands for its folder."""
    if not file.exists():
        raise InputError(f"{file}: No such file or directory. Give a label file or a folder.")
    if yolo.lists_classes(file):
        return str(file.parent), list(walk_files(str(file.parent), _refuse_unreadable))
    return str(file.parent), [str(file)]


def _kind_of_file(file: Path) -> str:
    suffix = file.suffix.lower()
    if suffix == ".txt" and voc.root_of_list(str(file)):
        return "voc"
    if suffix in (".yaml", ".yml", ".txt") or yolo.lists_classes(file):
        return "yolo"
    if kind := _marked_kind(str(file)):
        return kind
    if suffix in (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"):
        raise InputError(f"{file} is an archive. Unpack it, and give the folder.")
    if suffix in (".xml", ".csv") or is_image(file.name):
        raise InputError(f"{file} is not a label file of {_WHAT_IS_READ}.")
    return "coco"  # whose reader says what it lacks
