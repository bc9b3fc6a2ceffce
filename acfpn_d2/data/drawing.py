"""Pictures of labels, detections and maps.

Pillow draws them: detectron2's Visualizer would take longer than a small model does.
"""

import colorsys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pycocotools.mask as mask_util
from PIL import Image, ImageDraw, ImageFont

from .dataset import Dataset
from .images import DRAWN_ON, as_photo
from .masks import rle_at

_LEGIBLE_SIDE = 480  # a smaller image is enlarged, so that its names can be read
_PANEL_SIDE = 640
_MASK_OPACITY = 110
KEYPOINT_SCORE = 0.01  # the peak of a heat map; a flat one has 0.0003


def draw_objects(photo: Image.Image, objects: Iterable[Mapping[str, Any]]) -> Image.Image:
    """An RGB photo with COCO annotations or results, each of which has a ``category_name``."""
    zoom = -(-_LEGIBLE_SIDE // max(photo.size))
    picture = photo.resize((photo.width * zoom, photo.height * zoom))
    # The largest first, so that it hides no smaller one.
    coloured = [(one, _colour(i)) for i, one in enumerate(objects)]
    coloured.sort(key=lambda pair: -pair[0]["bbox"][2] * pair[0]["bbox"][3])
    for one, colour in coloured:
        if one.get("segmentation"):
            _tint(picture, _as_rle(one["segmentation"], photo.size), colour, zoom)

    coloured.sort(key=lambda pair: pair[0].get("score", 0))  # the strongest label on top
    # In step with the picture, unless that would bury its small objects.
    usual = zoom * np.median([max(one["bbox"][2:]) for one, _ in coloured] or [0])
    pen, line = ImageDraw.Draw(picture), max(round(min(max(picture.size) / 400, usual / 20)), 2)
    font = _font(5 * line + 4)
    for one, colour in coloured:
        x, y, width, height = (value * zoom for value in one["bbox"])
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=line)
        text = one["category_name"] + (f" {one['score']:.0%}" if "score" in one else "")
        text += " (crowd)" if one.get("iscrowd") else ""
        *_, right, bottom = pen.textbbox((2 * line, line), text, font)
        x, y = max(min(x, picture.width - right), 0), max(y - bottom, 0)
        pen.rectangle((x, y, x + right, y + bottom), fill=colour)
        pen.text((x + line, y), text, "black", font)
    for one, colour in coloured:  # last, as a name would hide the points at its box's top
        for u, v, score in np.reshape(one.get("keypoints", ()), (-1, 3)) * (zoom, zoom, 1):
            if score > KEYPOINT_SCORE:
                dot = (u - 2 * line, v - 2 * line, u + 2 * line, v + 2 * line)
                pen.ellipse(dot, fill=colour, outline="black")
    return picture


def draw_samples(dataset: Dataset, folder: Path, count: int) -> None:
    """Save some of a dataset's images with their labels."""
    for number, photo in enumerate(dataset.samples(count), 1):
        labels = [
            {**one, "category_name": dataset.classes.names[one["category_id"]]}
            for one in photo.record(len(dataset.keypoint_names))["annotations"]
        ]
        picture = draw_objects(as_photo(photo.path), labels)
        save_drawing(picture, folder / f"{number:02}_{Path(photo.path).stem}.jpg")


def save_drawing(picture: Image.Image, path: Path) -> None:
    """As a JPEG that says what it is: it may have its photo's name and size."""
    picture.save(path, quality=90, comment=DRAWN_ON)


def draw_map(photo: Image.Image, values: np.ndarray, low: float, high: float) -> Image.Image:
    """A map (H, W) over a grey copy of the photo that it covers, dark at ``low``."""
    colours = matplotlib.colormaps["inferno"]((values - low) / max(high - low, 1e-12), bytes=True)
    size = _panel_size(photo)
    heat = Image.fromarray(colours[..., :3]).resize(size, Image.Resampling.BILINEAR)
    return Image.blend(photo.convert("L").resize(size).convert("RGB"), heat, 0.75)


def side_by_side(panels: Sequence[tuple[str, Image.Image]], columns: int) -> Image.Image:
    """Titled pictures of one photo, in a grid."""
    (width, height), bar, gap = _panel_size(panels[0][1]), 32, 6
    step = (max(width, _PANEL_SIDE // 2) + gap, height + bar)
    sheet = Image.new(
        "RGB", (columns * step[0] - gap, -(-len(panels) // columns) * step[1]), "white"
    )
    pen, font = ImageDraw.Draw(sheet), _font(17)
    for i, (title, picture) in enumerate(panels):
        x, y = i % columns * step[0], i // columns * step[1]
        while font.getlength(title) > step[0] - 2 * gap:
            title = "…" + title[2:]
        pen.text((x + 2, y + 7), title, "black", font)
        sheet.paste(picture.resize((width, height), reducing_gap=2), (x, y + bar))
    return sheet


def _panel_size(photo: Image.Image) -> tuple[int, int]:
    scale = _PANEL_SIDE / max(photo.size)
    return max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)


def _as_rle(mask: Any, size: tuple[int, int]) -> dict[str, Any]:
    if isinstance(mask, list):
        return mask_util.merge(mask_util.frPyObjects(mask, *size[::-1]))
    return mask_util.frPyObjects(mask, *size[::-1]) if isinstance(mask["counts"], list) else mask


def _tint(picture: Image.Image, rle: dict[str, Any], colour: tuple[int, ...], zoom: int) -> None:
    x, y, width, height = map(int, mask_util.toBbox(rle))
    if width and height:
        inside = rle_at(rle, np.arange(y, y + height), np.arange(x, x + width))
        stencil = Image.fromarray(inside * np.uint8(_MASK_OPACITY))
        picture.paste(colour, (x * zoom, y * zoom), stencil.resize((width * zoom, height * zoom)))


def _colour(index: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep neighbouring hues apart."""
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((0.3 + 0.618 * index) % 1, 0.65, 1))


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own font has only Latin letters."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
