"""COCO's JSON."""

import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...paths import absolute
from ..checks import Records, checked_dataset
from ..dataset import Dataset
from .cvat import as_cvat_means_it


def read_coco(
    json_file: str | os.PathLike[str],
    image_root: str | os.PathLike[str] | None = None,
    *,
    masks: bool = False,
    decode: bool | None = None,
) -> Dataset:
    """Read and check a COCO file and its images.

    Args:
        image_root: the images' folder. By default it is found from the file's place.
        masks: objects need masks.
        decode: decode every image, to find damage. By default only a small set's are.

    Raises:
        InputError: with every problem found.
    """
    with _without_cycle_collection():
        return checked_dataset(_read_records(absolute(json_file)), image_root, masks, decode)


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """The collector would scan millions of fresh, acyclic objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _read_records(path: Path) -> Records:
    try:
        text = path.read_bytes()
        content = json.loads(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a COCO JSON file.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON in UTF-8: {error}.") from None

    def records(name: str, required: bool) -> list[dict[str, Any]]:
        found = (content.get(name) if isinstance(content, dict) else None) or []
        well_formed = isinstance(found, list) and all(isinstance(one, dict) for one in found)
        if not well_formed or (required and not found):
            raise InputError(
                f'{path} has no list of "{name}" records. Export the labels in COCO\'s format.'
            )
        return found

    images, categories = records("images", True), records("categories", True)
    if "annotations" not in content and (near := [k for k in content if "annot" in k.lower()]):
        raise InputError(f'{path} has "{near[0]}" but no "annotations". Rename that key.')
    annotations = [as_cvat_means_it(one) for one in records("annotations", False)]
    return Records(path, sha256(text).hexdigest(), images, categories, annotations)
