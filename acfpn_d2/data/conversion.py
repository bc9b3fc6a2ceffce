"""A dataset as a COCO file of its own."""

import json
import shutil
from pathlib import Path

from ..paths import atomic_write, make_folder, require_free
from .dataset import Dataset
from .embedded import is_extracted


def write_coco(dataset: Dataset, file: Path) -> None:
    """Images are named from the file's folder if they are in it, and else by their whole paths.

    Embedded ones are saved in a folder beside it.
    """
    if dataset.bad_keypoints:
        raise dataset.bad_keypoints.refusal(dataset.source)
    content, folder = dataset.as_coco(), file.with_name(f"{file.stem}_images")
    embedded = [one for one in content["images"] if is_extracted(one["file_name"])]
    if embedded:
        require_free(folder, "The embedded images' folder")
    make_folder(folder if embedded else file.parent, "The folder")
    for image in embedded:
        copy = folder / f"{image['id']}_{Path(image['file_name']).name}"
        image["file_name"] = str(shutil.copyfile(image["file_name"], copy))
    for image in content["images"]:
        if (path := Path(image["file_name"])).is_relative_to(file.parent):
            image["file_name"] = path.relative_to(file.parent).as_posix()
    with atomic_write(file) as stream:
        stream.write(json.dumps(content).encode())
