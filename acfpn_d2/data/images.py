"""Image files: their pixels as a viewer shows them, and what their headers say."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple

import numpy as np
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.utils.file_io import PathManager
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..errors import InputError
from ..limits import MAX_PIXELS
from .findings import progress_bar

_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_FILES_PER_TASK = 16

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray


class ImageHeader(NamedTuple):
    width: int  # upright: after the EXIF orientation is applied
    height: int
    orientation: int


def read_image(path: str, image_format: str = "BGR") -> np.ndarray:
    """An upright 8-bit image (H, W, C) in one of detectron2's ``INPUT.FORMAT``s."""
    return convert_PIL_to_numpy(as_photo(path), image_format)


def as_photo(image: ImageSource) -> Image.Image:
    """A path, a PIL image or a BGR array as an upright 8-bit RGB image."""
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if not isinstance(image, Image.Image | str | os.PathLike):
        raise InputError(
            f"The image is a {type(image).__name__}, but must be a path, a PIL image or an array."
        )
    name = "The PIL image" if isinstance(image, Image.Image) else os.path.expanduser(image)
    try:
        if isinstance(image, Image.Image):
            return _decode(image)
        with PathManager.open(name, "rb") as file, Image.open(file) as stored:
            return _decode(stored)
    except _UNREADABLE as error:
        raise InputError(f"{name} {_cause(error)}.") from None


def _decode(stored: Image.Image) -> Image.Image:
    _check_size(*stored.size)
    sixteen_bit = _is_sixteen_bit(stored)
    image = ImageOps.exif_transpose(stored)
    if sixteen_bit:  # Pillow's own conversion clips at 255
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8:
        raise InputError(f"The array is {array.dtype}, but must be uint8, with values in 0..255.")
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] == 3)):
        raise InputError(
            f"The array's shape is {array.shape}, but must be (H, W, 3) in BGR order, or (H, W). "
            "Give several images as a list."
        )
    try:
        _check_size(*array.shape[1::-1])
    except ValueError as error:
        raise InputError(f"The array {_cause(error)}.") from None
    return (
        Image.fromarray(array).convert("RGB")
        if array.ndim == 2
        else Image.fromarray(array[..., ::-1])
    )


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width}x{height} pixels, but must have from 1 to {MAX_PIXELS:,}")


def inspect_images(paths: Sequence[str], decode: bool) -> list[ImageHeader | str]:
    """Each file's header, or why it can't be used.

    Without ``decode``, only JPEG and PNG files that lack their end marker are decoded.
    """

    def inspect_some(start: int) -> list[ImageHeader | str]:
        return [_inspect(path, decode) for path in paths[start : start + _FILES_PER_TASK]]

    results: list[ImageHeader | str] = []
    progress = progress_bar(total=len(paths), desc="Checking images")
    with progress, ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for some in pool.map(inspect_some, range(0, len(paths), _FILES_PER_TASK)):
            results += some
            progress.update(len(some))
    return results


def _inspect(path: str, decode: bool) -> ImageHeader | str:
    try:
        with open(path, "rb") as file, Image.open(file) as image:
            _check_size(*image.size)
            _is_sixteen_bit(image)
            width, height = _stored_size(image)
            orientation = _orientation(image, decode)
            if decode or _looks_cut(file, image.format):
                image.draft(None, (1, 1))  # a JPEG's whole stream is read, at an eighth of its size
                image.load()
    except _UNREADABLE as error:
        return _cause(error)
    sideways = orientation >= 5
    return ImageHeader(*((height, width) if sideways else (width, height)), orientation)


def _stored_size(image: Image.Image) -> tuple[int, int]:
    tags = getattr(image, "tag_v2", None)  # Pillow reports a TIFF's size already turned
    if tags is None:
        return image.size
    return tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]


def _orientation(image: Image.Image, decode: bool) -> int:
    # Pillow's PNG reader decodes every pixel to look for EXIF behind them; the base class doesn't.
    exif = image.getexif() if decode else Image.Image.getexif(image)
    orientation = exif.get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _looks_cut(file: BinaryIO, file_format: str | None) -> bool:
    marker = _END_MARKERS.get(file_format or "")
    if marker is None:
        return False
    file.seek(-len(marker), os.SEEK_END)
    return file.read() != marker


def _is_sixteen_bit(image: Image.Image) -> bool:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return True
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are signed, 32-bit or floating point, and have no set range")
    return False


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "does not exist"
    if isinstance(error, UnidentifiedImageError):
        return "is not an image that Pillow can read"
    return f"can't be read: {error}"
