"""What a report calls a dataset and its images. It is passed on, so it has no whole path."""

import os
from pathlib import PurePath

from detectron2.data import DatasetCatalog, MetadataCatalog

from ...data.embedded import lasting_name
from ...data.sources import path_and_choices
from ...data.splits import is_file_name
from ...paths import path_end
from ..outcome import Outcome


class Names:
    """
    Attributes:
        paths: each image's file, or None if its record has none.
        files: each image's name, from the dataset's image folder.
    """

    def __init__(self, outcome: Outcome) -> None:
        self.dataset = name = outcome.dataset
        if is_file_name(name):
            path, choices = path_and_choices(name)
            self.dataset = "#".join([path_end(path), *choices])
        by_id = {one.get("image_id"): one.get("file_name") for one in DatasetCatalog.get(name)}
        self.paths: list[str | None] = [by_id.get(image["id"]) for image in outcome.images]
        root = MetadataCatalog.get(name).get("image_root")
        self.files = [
            _from_root(PurePath(lasting_name(os.fspath(path))), root) if path else str(image["id"])
            for path, image in zip(self.paths, outcome.images, strict=True)
        ]


def _from_root(path: PurePath, root: str | None) -> str:
    return path.relative_to(root).as_posix() if root and path.is_relative_to(root) else path.name
