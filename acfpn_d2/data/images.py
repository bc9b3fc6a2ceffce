"""Image files: their pixels as a viewer shows them, and what their headers say."""

import os
import re
import struct
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from hashlib import blake2b
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.utils.file_io import PathManager
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from ..errors import InputError
from ..limits import MAX_PIXELS
from .findings import progress_bar
from .pixels import eight_bit, opaque

DRAWN_ON = b"acfpn_d2 has drawn on this picture"  # a JPEG's comment
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_FILES_PER_TASK = 16
_NOT_A_PAGE = 0b101  # TIFF: a smaller copy, or a mask
_DEEP_COLOUR = re.compile(r"(RGB|RGBA|LA);16[BLN]")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray


class ImageHeader(NamedTuple):
    width: int  # upright: after the EXIF orientation is applied
    height: int
    orientation: int
    look: int | None  # a hash of the pixels, if they were decoded


def read_image(path: str, image_format: str = "BGR", keep_contrast: bool = True) -> np.ndarray:
    """An upright 8-bit image (H, W, C) in one of detectron2's ``INPUT.FORMAT``s."""
    return convert_PIL_to_numpy(as_photo(path, keep_contrast), image_format)


def as_photo(image: ImageSource, keep_contrast: bool = True) -> Image.Image:
    """A path, a PIL image or a BGR array as an upright 8-bit RGB image.

    Args:
        keep_contrast: ``INPUT.KEEP_CONTRAST``.
    """
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if not isinstance(image, Image.Image | str | os.PathLike):
        raise InputError(
            f"The image is a {type(image).__name__}, but must be a path, a PIL image or an array."
        )
    if isinstance(image, Image.Image):
        with _naming_faults("The PIL image"):
            return _decode(image, keep_contrast)
    with closing(read_pages(image, keep_contrast)) as pages:
        return next(pages)[0]


def read_pages(
    path: str | os.PathLike[str], keep_contrast: bool
) -> Generator[tuple[Image.Image, int], None, None]:
    """Each page or frame of an image file, and how many there are."""
    name = os.path.expanduser(path)
    with _naming_faults(name), PathManager.open(name, "rb") as file, _open(file) as stored:
        pages = _pages(stored)
        for number in pages:
            if number != stored.tell():
                stored.seek(number)
            yield _decode(stored, keep_contrast), len(pages)


def _pages(stored: Any) -> list[int]:
    """Without previews: a camera's further pictures in a JPEG, and a TIFF's overviews and masks."""
    count = 1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)
    if count == 1 or stored.format != "TIFF":
        return list(range(count))
    tag = ExifTags.Base.NewSubfileType
    kinds = [page.getexif().get(tag, 0) for page in ImageSequence.Iterator(stored)]
    return [number for number, kind in enumerate(kinds) if not kind & _NOT_A_PAGE] or [0]


@contextmanager
def _naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise InputError(f"{name} {_cause(error)}.") from None


def _open(file: BinaryIO) -> Image.Image:
    _load_plug_ins()
    return Image.open(file)


@cache
def _load_plug_ins() -> None:
    """Phones' formats, if the ``photos`` extra is installed."""
    with suppress(ImportError):
        import_module("pi_heif").register_heif_opener()
    with suppress(ImportError):
        import_module("pillow_avif")


def _decode(stored: Image.Image, keep_contrast: bool) -> Image.Image:
    _check_size(*stored.size)
    image = stored
    if _is_sixteen_bit(stored):  # Pillow's own conversion clips at 255
        pixels = np.asarray(stored).astype(np.uint16)
        scaled = eight_bit(pixels) if keep_contrast else np.rint(pixels / 257).astype(np.uint8)
        image = Image.fromarray(scaled)
    elif keep_contrast and _DEEP_COLOUR.search(str(getattr(stored, "tile", ""))[:200]):
        image = _deep_colour(stored)
    stored.load()  # which turns a TIFF upright by itself
    if stored.mode == "P" and stored.palette is None:
        raise ValueError("its palette is missing")
    if (orientation := _orientation(stored, decode=True)) > 1:
        image = image.transpose(_UPRIGHT[orientation])
    elif image is stored and image.mode == "RGB":
        image = image.copy()  # the file is about to be closed
    if keep_contrast and image.has_transparency_data:
        image = opaque(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}  # or its EXIF would turn it once more
    return image


def _deep_colour(stored: Any) -> Image.Image:
    """Pillow keeps only the upper byte of 16-bit colour, where 12 bits are nearly black."""
    try:
        import cv2
    except ImportError:
        raise ValueError("16-bit colour needs OpenCV: pip install opencv-python-headless") from None
    stored.fp.seek(0)
    content, page = np.frombuffer(stored.fp.read(), np.uint8), stored.tell()
    pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, range=(page, page + 1))[1]
    if not pages or (pixels := pages[0]).ndim != 3:
        raise ValueError("OpenCV can't decode its 16-bit colour")
    colour, alpha = eight_bit(pixels[..., 2::-1]), (pixels[..., 3:] // 256).astype(np.uint8)
    return Image.fromarray(np.dstack([colour, alpha]))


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
        with open(path, "rb") as file, _open(file) as image:
            if image.info.get("comment") == DRAWN_ON:
                return "is a picture that acfpn has drawn boxes on, and not the photo itself"
            _check_size(*image.size)
            _is_sixteen_bit(image)
            width, height = _stored_size(image)
            orientation = _orientation(image, decode)
            look = None
            if decode or _looks_cut(file, image.format):
                image.draft(None, (1, 1))  # a JPEG's whole stream is read, at an eighth of its size
                look = _hash(image)
    except _UNREADABLE as error:
        return _cause(error)
    sideways = orientation >= 5
    return ImageHeader(*((height, width) if sideways else (width, height)), orientation, look)


def file_digest(path: str) -> bytes:
    status = os.stat(path)
    return _digest(path, status.st_size, status.st_mtime_ns)


@cache
def _digest(path: str, size: int, changed_at: int) -> bytes:
    with open(path, "rb") as file:
        return blake2b(file.read(), digest_size=16).digest()


def _hash(image: Image.Image) -> int:
    pixels = image.convert("RGBA") if image.mode in ("P", "1") else image
    return int.from_bytes(blake2b(pixels.tobytes(), digest_size=8).digest(), "big")


def _stored_size(image: Image.Image) -> tuple[int, int]:
    tags = getattr(image, "tag_v2", None)  # Pillow reports a TIFF's size already turned
    if tags is None:
        return image.size
    return tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]


def _orientation(image: Image.Image, decode: bool) -> int:
    # Pillow's PNG reader decodes every pixel to look for EXIF behind them; the base class doesn't.
    try:
        exif = image.getexif() if decode else Image.Image.getexif(image)
        orientation = exif.get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore a broken header too
        return 1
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
        extra = "" if "HEIF" in Image.OPEN else " (HEIC and AVIF need the `photos` extra)"
        return f"is not an image that Pillow can read{extra}"
    return f"can't be read: {error}"
