"""Images that are stored inside a label file. They are files for as long as the process lives."""

import base64
import io
import os
from functools import cache
from tempfile import TemporaryDirectory

from PIL import Image, UnidentifiedImageError

from .records import Unusable

_PREFIX = "acfpn-embedded-"


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix=_PREFIX)


def decode_picture(text: str) -> tuple[bytes, Image.Image]:
    """From base64, with or without a data URL's head."""
    content = base64.b64decode(text.rpartition(",")[2])
    try:
        return content, Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        raise Unusable("has an embedded picture that can't be decoded") from None


def extract(text: str, stem: str) -> str:
    """Returns the file. ``stem`` is an absolute path that stands for it, without a suffix."""
    content, picture = decode_picture(text)
    suffix = ".jpg" if picture.format in ("JPEG", "MPO") else f".{picture.format}".lower()
    path = _scratch().name + os.path.normpath(stem) + suffix
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(content)
    return path


def is_extracted(path: str) -> bool:
    return _PREFIX in path and path.startswith(_scratch().name)


def lasting_name(path: str) -> str:
    """An image's path or, if it was extracted, the path that stands for it."""
    return path.removeprefix(_scratch().name) if is_extracted(path) else path
