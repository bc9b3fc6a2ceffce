"""The report's photos. The page draws the boxes and names over them, in the reader's own fonts."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...data.images import as_photo
from ...errors import InputError
from ..analysis import Analysis
from ..outcome import Objects, Outcome
from ..suspects import Suspect
from .naming import Names

WORST_IMAGES, CROPS = 8, 30
_WHOLE_SIDE, _CROP_SIDE = 720, 320  # pixels, at most
_MOST_BOXES = 400  # on one picture
_DECODERS = 2  # each holds a whole photo


class Mark(NamedTuple):
    """A box, as shares of its picture's width and height."""

    box: list[float]
    name: str
    score: float | None
    wrong: bool


@dataclass
class Picture:
    """
    Attributes:
        window: x, y, width and height in the image.
        source: a data URL, or None if the image can't be read.
    """

    image: int
    window: np.ndarray
    side: int
    labels: list[Mark]
    detections: list[Mark]
    source: str | None = None


class Worst(NamedTuple):
    picture: Picture
    missed: int
    false: int


def worst_images(model: Analysis) -> list[Worst]:
    """Those with the most errors at the threshold."""
    outcome, threshold = model.outcome, model.threshold
    missed, false = outcome.missed(threshold), outcome.false(threshold)
    all_labels = outcome.by_image(outcome.labels, outcome.counted)
    all_found = outcome.by_image(outcome.found, false | outcome.true(threshold))
    errors = [missed[a].sum() + false[b].sum() for a, b in zip(all_labels, all_found, strict=True)]
    worst = []
    for image in np.argsort(np.negative(errors), kind="stable")[:WORST_IMAGES].tolist():
        labels, found, window = all_labels[image], all_found[image], _whole(outcome, image)
        if errors[image]:
            marks = _marks(outcome, window, labels, missed[labels], found, false[found])
            picture = Picture(image, window, _WHOLE_SIDE, *marks)
            worst.append(Worst(picture, missed[labels].sum(), false[found].sum()))
    return worst


def crop(outcome: Outcome, suspect: Suspect) -> Picture:
    """A square about the suspect's boxes. The other labels in it show what is there already."""
    labels, found = (np.array([i] * (i >= 0), int) for i in (suspect.label, suspect.detection))
    boxes = np.concatenate([outcome.labels.box[labels], outcome.found.box[found]])
    start, end = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
    size = _whole(outcome, suspect.image)[2:]
    extent = np.minimum(max(1.6 * (end - start).max(), 48), size)
    window = np.concatenate([np.clip((start + end - extent) / 2, 0, size - extent), extent])

    corners, sides = outcome.labels.box[:, :2], outcome.labels.box[:, 2:]
    inside = ((corners < window[:2] + extent) & (corners + sides > window[:2])).all(1)
    inside[labels] = True  # even one without a size, on the image's edge
    labels = np.flatnonzero(inside & outcome.counted & (outcome.labels.image == suspect.image))
    marks = _marks(outcome, window, labels, labels == suspect.label, found, found >= 0)
    return Picture(suspect.image, window, _CROP_SIDE, *marks)


def _whole(outcome: Outcome, image: int) -> np.ndarray:
    return np.array([0, 0, outcome.images[image]["width"], outcome.images[image]["height"]], float)


def _marks(
    outcome: Outcome,
    window: np.ndarray,
    labels: np.ndarray,
    wrong_labels: np.ndarray,
    found: np.ndarray,
    wrong_found: np.ndarray,
) -> tuple[list[Mark], list[Mark]]:
    """The wrong and the small ones last, so that they are on top."""

    def marks(objects: Objects, indices: np.ndarray, wrong: np.ndarray) -> list[Mark]:
        boxes = (objects.box[indices] - [*window[:2], 0, 0]) / np.tile(window[2:], 2)
        return [
            Mark(
                boxes[i].tolist(),
                outcome.class_names[objects.kind[indices[i]]],
                outcome.scores[indices[i]] if objects is outcome.found else None,
                bool(wrong[i]),
            )
            for i in np.lexsort((-boxes[:, 2:].prod(1), wrong))[-_MOST_BOXES:]
        ]

    return marks(outcome.labels, labels, wrong_labels), marks(outcome.found, found, wrong_found)


def fill(pictures: Sequence[Picture], outcome: Outcome, names: Names) -> None:
    """Give each its ``source``. An image is decoded once for all its pictures."""
    by_image = defaultdict(list)
    for picture in pictures:
        by_image[picture.image].append(picture)

    def fill_image(image: int) -> None:
        try:
            photo = as_photo(names.paths[image] or "")
        except InputError:
            return
        # In other people's records, the labelled size may not be the file's.
        scale = np.tile(photo.size / _whole(outcome, image)[2:], 2)
        for picture in by_image[image]:
            picture.source = _encoded(photo, picture.window * scale, picture.side)

    with ThreadPoolExecutor(_DECODERS) as pool:
        list(pool.map(fill_image, by_image))


def _encoded(photo: Image.Image, window: np.ndarray, side: int) -> str:
    width, height = np.maximum(window[2:] * min(side / window[2:].max(), 1), 1).round().astype(int)
    left, top = window[:2]
    right, bottom = np.minimum(window[:2] + window[2:], photo.size)
    small = photo.resize((width, height), box=(left, top, right, bottom), reducing_gap=2)
    small.save(content := io.BytesIO(), "JPEG", quality=82)  # without the photo's EXIF
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
