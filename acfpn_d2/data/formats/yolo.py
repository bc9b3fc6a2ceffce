"""YOLO: a text file for each image, whose lines are a class's number and shares of the image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from ...errors import InputError
from ..findings import progress_bar
from ..records import Parts, Record, Records, Unusable, numbers
from . import yolo_files
from .layout import IMAGE_FOLDERS, NO_IMAGE, Images, by_split, glance, some, split_named, stem_of
from .yolo_files import Description, lists_classes

_LINE = re.compile(rb"(?m)^\s*\d+(\.0*)?([ \t,;]+[-+]?[\d.][-+.\deE]*){4}")
_SLACK = 0.1  # of the image, by which a shape may overhang it
_ADVICE = (
    "A line is a class's number from 0, then a box's centre x, centre y, width and height or a "
    "polygon's points, all as shares of the image's size, with spaces between them."
)


def signs(files: Sequence[str]) -> list[str]:
    """The files that describe a YOLO set, and one label file of each folder."""
    by_folder: dict[str, str] = {}
    for file in files:
        is_new = file.lower().endswith(".txt") and os.path.dirname(file) not in by_folder
        if is_new and _LINE.search(glance(file)):
            by_folder[os.path.dirname(file)] = file
    return [*filter(yolo_files.is_data_yaml, files), *by_folder.values()]


def parts(path: Path, files: Sequence[str]) -> Parts:
    """Images that a YAML file or a list names, or else those of each folder of labels."""
    folder = path if path.is_dir() else path.parent
    if path.is_file() and not lists_classes(path) and path.suffix.lower() == ".txt":
        return {"": [partial(_read_listed, entries=[path], yaml=None)]}
    yaml = yolo_files.data_yaml(path, files)
    if entries := yaml.entries() if yaml else _lists(folder, files):
        read = partial(_read_listed, yaml=yaml)
        return {split: [partial(read, entries=places)] for split, places in entries.items()}
    examples = [
        file for file in signs(yolo_files.all_files(path, files)) if file[-4:].lower() == ".txt"
    ]
    return {
        split: [partial(_read_folders, folders=list(map(os.path.dirname, own)), yaml=yaml)]
        for split, own in (by_split(str(folder), examples) or {"": []}).items()
    }


def _lists(folder: Path, files: Sequence[str]) -> dict[str, list[Path]]:
    """Darknet's train.txt and valid.txt."""
    named = (Path(file) for file in files if split_named(os.path.basename(file)[:-4]))
    lists = [file for file in named if file.parent == folder and file.suffix.lower() == ".txt"]
    return {split_named(file.stem): [file] for file in lists if yolo_files.lists_images(file)}


def _read_listed(records: Records, entries: Sequence[Path], yaml: Description | None) -> None:
    if records.image_root and any(map(Path.is_dir, entries)):
        raise InputError(f"{records.source} names its images' folders. Leave the image folder out.")
    by_folder = defaultdict(list)
    for image in yolo_files.images_of(records, entries):
        by_folder[os.path.dirname(image)].append(image)
    pairs = [(label_folder(folder), images) for folder, images in by_folder.items()]
    _read(records, pairs, yaml, whole_folders=all(map(Path.is_dir, entries)))


def label_folder(images: str) -> str:
    """``labels`` in place of the last ``images``, or else the images' own folder."""
    names = Path(images).parts
    swapped = [
        Path(*names[:i], labels, *names[i + 1 :])
        for i in reversed(range(len(names)))
        for labels in ("labels", "Labels")
        if names[i] in IMAGE_FOLDERS
    ]
    places = map(str, [*swapped, Path(images, "labels")])
    return next((place for place in places if _label_files(place)), images)


def _read_folders(records: Records, folders: Sequence[str], yaml: Description | None) -> None:
    images, pairs = Images(records), []
    for folder in folders:
        stems = _label_files(folder).keys()
        fitting = {one: len(stems & images.by_stem(one)) for one in images.folders_near(folder)}
        if any(fitting.values()):
            by_stem = images.by_stem(best := max(fitting, key=fitting.__getitem__))
            # Where the splits share their images' folder, the others' are not background.
            top = os.path.commonpath([folder, best])
            is_shared = by_split(top, [f"{folder}/"]).keys() != by_split(top, [f"{best}/"]).keys()
            own = [stem for stem in by_stem if stem in stems or not is_shared]
            pairs.append((folder, [file for stem in own for file in by_stem[stem]]))
        else:
            records.problems.add(f"the labels in {folder} have no images", NO_IMAGE)
    _read(records, pairs, yaml, whole_folders=True)


def _label_files(folder: str) -> dict[str, str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    texts = (name for name in names if name.lower().endswith(".txt") and not name.startswith("."))
    return {stem_of(name): os.path.join(folder, name) for name in texts}


def _read(
    records: Records,
    folders: Sequence[tuple[str, list[str]]],
    yaml: Description | None,
    whole_folders: bool,
) -> None:
    """``folders``: each folder of labels, with the images that are looked for in it."""
    records.in_fractions, labels = True, dict[str, str | None]()
    for folder, images in folders:
        for image, file in _pair(records, images, _label_files(folder), whole_folders).items():
            if (earlier := labels.get(image)) and file:
                both = some(records.folder, [earlier, file])
                advice = "Give the folder of labels that you mean."
                records.problems.add(f"{records.place(image)} has two label files: {both}", advice)
            labels[image] = earlier or file
    if not any(labels.values()):
        if not records.problems:
            advice = "Each image's .txt file is beside it, or in labels/ in place of images/."
            records.problems.add(f"none of its {len(labels):,} images has a label file", advice)
        return
    description = yaml or yolo_files.description_near(records, folders[0][0])
    for name in description.names.values():
        records.add_class(name, **description.keypoint_fields)
    records.digest.update(repr(description.names).encode())
    for image in progress_bar(sorted(labels), desc="Reading labels"):
        image_id = records.add_image("", image)
        if file := labels[image]:
            with records.reading(records.place(file)):
                for where, line in records.lines_of(file):
                    with records.reading(where):
                        name, fields = _read_line(line, description)
                        records.add_object(where, image_id, name, **fields)


def _pair(
    records: Records, images: Iterable[str], files: dict[str, str], whole_folder: bool
) -> dict[str, str | None]:
    """An image without a label file is background."""
    pairs, owners = {}, dict[str, str]()
    for image in images:
        pairs[image] = file = files.get(stem_of(image))
        if file and owners.setdefault(file, image) != image:
            both = some(records.folder, [owners[file], image])
            advice = "Rename or remove the one that is not meant."
            records.problems.add(f"{records.place(file)} fits both {both}", advice)
    left = sorted(file for file in files.values() if file not in owners) if whole_folder else []
    if orphans := [file for file in left if _LINE.search(glance(file))]:
        finding = f"label files without an image are left out: {some(records.folder, orphans)}"
        records.warnings.add(finding, NO_IMAGE)
    return pairs


def _read_line(line: str, description: Description) -> tuple[str, Record]:
    words = line.split()
    try:
        number, *values = numbers(words)
    except Unusable as error:
        raise Unusable(str(error), _ADVICE) from None
    if number not in description.names:
        known = f"{description.file.name} has {len(description.names)} classes, numbered from 0"
        raise Unusable(f"has the class {words[0]}, but {known}", "Name every class there.")
    count, depth = description.keypoint_shape
    is_polygon = not count and len(values) >= 6 and len(values) % 2 == 0
    if not is_polygon and len(values) != 4 + count * depth:
        more = "Keypoints need kpt_shape in data.yaml. A score after the box is not a label."
        raise Unusable(f"has {len(values)} numbers after its class", f"{_ADVICE} {more}")
    shape = values if is_polygon else values[:4]
    if min(shape) < -_SLACK or max(shape) > 1 + _SLACK:
        raise Unusable(f"has {max(shape, key=lambda v: abs(v - 0.5)):g}, outside 0 to 1", _ADVICE)
    if is_polygon:
        return description.names[number], {"segmentation": [values]}
    x, y, width, height = shape
    fields: Record = {"bbox": [x - width / 2, y - height / 2, width, height]}
    if count:
        points = [values[i : i + depth] for i in range(4, len(values), depth)]
        seen = [p if depth == 3 else [*p, 2 * (min(p) >= 0 and max(p) > 0)] for p in points]
        fields["keypoints"] = [value for point in seen for value in point]
    return description.names[number], fields
