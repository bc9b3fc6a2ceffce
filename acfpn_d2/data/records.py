"""What every format's reader fills: plain, unchecked records with COCO's fields."""

import csv
import json
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from .fields import as_number
from .findings import Findings

Record = dict[str, Any]
# The key of a record's place in the user's files, in words. COCO's records go by their ids.
WHERE = "acfpn:where"
_AS_EXPORTED = "Mend the file, or export the labels again."


class Unusable(Exception):
    """Says what is wrong with a record, as the rest of a sentence that starts with its place."""

    def __init__(self, finding: str, advice: str = _AS_EXPORTED) -> None:
        super().__init__(finding)
        self.advice = advice


@dataclass
class Records:
    """
    Attributes:
        source: what the user named, with the split that is read.
        folder: the one that places are given from.
        image_root: the images' folder, if the user gave it.
        listing: the file from whose place the images are looked for. None: they are found.
        likely_root: where that file says that they are.
        in_fractions: coordinates are shares of their image's width and height.
    """

    source: Path
    folder: Path
    image_root: Path | None
    listing: Path | None = None
    likely_root: Path | None = None
    is_coco_json: bool = False
    in_fractions: bool = False
    images: list[Record] = field(default_factory=list)
    categories: list[Record] = field(default_factory=list)
    annotations: list[Record] = field(default_factory=list)
    problems: Findings = field(default_factory=Findings)
    warnings: Findings = field(default_factory=Findings)
    digest: Any = field(default_factory=sha256)  # of the files that were read

    def place(self, file: str) -> str:
        return file.removeprefix(f"{self.folder}{os.sep}")

    @contextmanager
    def reading(self, where: str) -> Iterator[None]:
        """A fault in the block becomes a problem of that place, and reading goes on after it."""
        try:
            yield
        except Unusable as error:
            self.problems.add(f"{where} {error}", error.advice)
        except OSError as error:
            self.problems.add(f"{where} can't be read: {error.strerror}", _AS_EXPORTED)
        except UnicodeError:
            self.problems.add(f"{where} is not in UTF-8 or UTF-16", "Save it as UTF-8.")
        except json.JSONDecodeError as error:
            self.problems.add(f"{where} is not valid JSON: {error}", _AS_EXPORTED)
        except KeyError as error:
            self.problems.add(f"{where} has no {error}", _AS_EXPORTED)
        except (ValueError, TypeError, AttributeError, IndexError, csv.Error) as error:
            self.problems.add(f"{where} is malformed: {error}", _AS_EXPORTED)

    def bytes_of(self, file: str) -> bytes:
        with open(file, "rb") as stream:
            content = stream.read()
        self.digest.update(content)
        return content

    def text_of(self, file: str) -> str:
        content = self.bytes_of(file)
        return content.decode(json.detect_encoding(content))

    def lines_of(self, file: str) -> list[tuple[str, str]]:
        """Each line that is not blank, after its place."""
        place, lines = self.place(file), enumerate(self.text_of(file).splitlines(), 1)
        return [(f"{place}, line {n}", line.strip()) for n, line in lines if line.strip()]

    def add_class(self, name: str, **fields: Any) -> None:
        self.categories.append(
            {"id": len(self.categories) + 1, "name": _class_name(name), **fields}
        )

    def add_image(self, where: str, file_name: str, width: Any = None, height: Any = None) -> int:
        """Returns its id."""
        who = f"the image {self.place(file_name)}" + (where and f" of {where}")
        size = {"width": width, "height": height}
        self.images.append({"id": len(self.images) + 1, "file_name": file_name, WHERE: who, **size})
        return len(self.images)

    def add_object(self, where: str, image_id: int, name: Any, **fields: Any) -> None:
        if not isinstance(name, str | int) or not (name := _class_name(str(name))):
            raise Unusable("has no class", "Give each object a class.")
        self.annotations.append({WHERE: where, "image_id": image_id, "category_id": name, **fields})

    def number_classes(self) -> None:
        """From names to ids. Classes that no file lists follow the listed ones, by name."""
        listed = {one["name"] for one in self.categories}
        for name in sorted({one["category_id"] for one in self.annotations} - listed):
            self.add_class(name)
        ids = {one["name"]: one["id"] for one in self.categories}
        for one in self.annotations:
            one["category_id"] = ids[one["category_id"]]


@lru_cache(maxsize=4096)
def _class_name(text: str) -> str:
    """One spelling for those that look the same: macOS stores an accent apart from its letter."""
    return " ".join(unicodedata.normalize("NFC", text).split())


Reader = Callable[[Records], None]
Parts = dict[str, list[Reader]]  # by split; "" has the labels that are in none


def numbers(values: Sequence[Any]) -> list[float]:
    """From numbers or text, with a decimal point or a decimal comma."""
    found: list[Any] = [as_number(v.replace(",", ".") if isinstance(v, str) else v) for v in values]
    if None in found:
        raise Unusable(f"has {values[found.index(None)]!r} in place of a number")
    return found


def only_class(ticked: Sequence[str]) -> str:
    """Of a tool that lets an object have several. "" if it has none."""
    if len(names := list(dict.fromkeys(ticked))) > 1:
        raise Unusable(f"has several classes, {names}", "Give each object one class.")
    return "".join(names)


def in_pixels(record: Record, width: int, height: int) -> Record:
    """Of a record in fractions. The rounding gives back the pixels that were drawn."""

    def scaled(values: list[float], factors: tuple[int, ...]) -> list[float]:
        return [round(v * factors[i % len(factors)], 2) for i, v in enumerate(values)]

    record = dict(record)
    if "bbox" in record:
        record["bbox"] = scaled(record["bbox"], (width, height))
    if "segmentation" in record:
        record["segmentation"] = [scaled(one, (width, height)) for one in record["segmentation"]]
    if "keypoints" in record:
        record["keypoints"] = scaled(record["keypoints"], (width, height, 1))
    return record
