"""Reading and writing videos, through OpenCV."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError

# A container's count of frames is an estimate, so only a clear shortfall is a cut file.
_WHOLE_SHARE = 0.9


def _opencv() -> Any:
    try:
        import cv2
    except ImportError:
        raise InputError("Videos need OpenCV: pip install opencv-python-headless") from None
    return cv2


class VideoReader:
    """Iterates over a video's frames, upright and in RGB."""

    def __init__(self, path: str) -> None:
        cv2, self.path = _opencv(), path
        # Absolute, as FFmpeg reads a name with a colon as a protocol.
        self._capture = cv2.VideoCapture(os.path.abspath(path), cv2.CAP_FFMPEG)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.fps = self._capture.get(cv2.CAP_PROP_FPS)
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[Image.Image]:
        count = 0
        try:
            while (frame := self._capture.read()[1]) is not None:
                count += 1
                yield Image.fromarray(frame[..., ::-1])
        finally:
            self._capture.release()
        if not count:
            raise InputError(f"{self.path} is not a video that OpenCV can read.")
        if count < _WHOLE_SHARE * self.length:
            raise InputError(f"{self.path} breaks off after {count} of its {self.length} frames.")


class VideoWriter:
    def __init__(self, path: Path, fps: float, size: tuple[int, int]) -> None:
        cv2 = _opencv()
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        self._writer = cv2.VideoWriter(str(path.absolute()), codec, fps if fps > 0 else 25, size)
        if not self._writer.isOpened():
            raise OSError(f"OpenCV can't write an MPEG-4 video of {size[0]}x{size[1]} pixels")

    def write(self, picture: Image.Image) -> None:
        self._writer.write(np.ascontiguousarray(np.asarray(picture)[..., ::-1]))

    def close(self) -> None:
        self._writer.release()
