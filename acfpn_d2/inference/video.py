"""Reading and writing videos, through PyAV."""

import os
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import InputError

_CLOCK = Fraction(1, 90_000)
_SLACK = 0.25  # seconds, and two frames more, by which a sound file may end before its header says


def _pyav() -> Any:
    try:
        import av
    except ImportError:
        raise InputError("Videos need PyAV: pip install av") from None
    return av


class VideoReader:
    """Iterates over a video's frames as a player shows them, each with its time in seconds.

    A damaged video is read as far as it goes, and then raises ``InputError``.
    """

    def __init__(self, path: str) -> None:
        self.av, self.path = _pyav(), path
        try:
            # Absolute, as FFmpeg reads a name with a colon as a protocol.
            self.file = self.av.open(os.path.abspath(path))
            self.stream = self.file.streams.video[0]
        except (self.av.FFmpegError, IndexError):
            raise InputError(f"{path} is not a video that FFmpeg can read.") from None
        self.rate = float(self.stream.average_rate or self.stream.guessed_rate or 25)
        self.seconds = (self.file.duration or 0) / self.av.time_base
        if self.file.format.name == "avi":  # FFmpeg shortens a cut one's duration to fit
            self.seconds = self.stream.frames * float(self.stream.time_base)
        self.length = max(round(self.seconds * self.rate), 1)
        self._damaged, self._end = False, 0.0

    def __iter__(self) -> Iterator[tuple[Image.Image, float]]:
        count, first, time = 0, None, -1 / self.rate
        with self.file:
            for frame in self._deinterlaced(self._decoded()):
                first = frame.time if first is None else first
                stamp = None if frame.time is None else frame.time - first
                time = stamp if stamp is not None and stamp > time else time + 1 / self.rate
                count += 1
                yield self._upright(frame), time
        if not count:
            raise InputError(f"{self.path} has no frame that FFmpeg can read.")
        if self._end < self.seconds - _SLACK - 2 / self.rate:
            raise InputError(f"{self.path} breaks off after {count} of its {self.length} frames.")
        if self._damaged:
            raise InputError(f"{self.path} is damaged, so some of its frames are wrong or missing.")

    def _decoded(self) -> Iterator[Any]:
        start, begun = (self.file.start_time or 0) / self.av.time_base, False
        try:
            for packet in self.file.demux():  # the sound's too, as it may outlast the picture
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = (stamp + (packet.duration or 0)) * float(packet.time_base)
                    self._end = max(self._end, end - start)
                if packet.stream.index != self.stream.index:
                    continue
                try:
                    frames = packet.decode()
                except self.av.FFmpegError:
                    frames = None
                # A recording may begin between two key frames.
                faulty = frames is None or packet.is_corrupt or any(f.is_corrupt for f in frames)
                self._damaged |= begun and faulty
                begun |= bool(frames)
                yield from frames or ()
        except self.av.FFmpegError:
            self._damaged = True

    def _deinterlaced(self, frames: Iterator[Any]) -> Iterator[Any]:
        graph = None
        for frame in frames:
            if graph is None and not frame.interlaced_frame:
                yield frame
                continue
            if graph is None:
                graph = self.av.filter.Graph()
                source = graph.add_buffer(template=frame, time_base=frame.time_base)
                weave = graph.add("yadif", "mode=send_frame:deint=interlaced")
                graph.link_nodes(source, weave, graph.add("buffersink")).configure()
            graph.push(frame)
            yield from self._ready(graph)
        if graph is not None:
            graph.push(None)
            yield from self._ready(graph)

    def _ready(self, graph: Any) -> Iterator[Any]:
        with suppress(self.av.BlockingIOError, self.av.EOFError):
            while True:
                yield graph.pull()

    def _upright(self, frame: Any) -> Image.Image:
        width = round(frame.width * float(self.stream.sample_aspect_ratio or 1))  # in square pixels
        return frame.to_image(width=width, height=frame.height).rotate(frame.rotation, expand=True)


class VideoWriter:
    """H.264 in MP4, which browsers play. Each frame keeps its time."""

    def __init__(self, path: Path, rate: float, size: tuple[int, int]) -> None:
        self.av = _pyav()
        self.file = self.av.open(str(path.absolute()), "w", options={"movflags": "+faststart"})
        self.stream = self.file.add_stream("h264", Fraction(rate).limit_denominator(1001))
        self.stream.width, self.stream.height = (side + side % 2 for side in size)
        self.stream.pix_fmt, self.stream.codec_context.time_base = "yuv420p", _CLOCK
        self.stream.options = {"preset": "veryfast", "bf": "0"}
        self._step, self._last = round(1 / rate / _CLOCK), -1

    def write(self, picture: Image.Image, time: float) -> None:
        frame = self.av.VideoFrame.from_image(picture)
        self._last = max(round(time / _CLOCK), self._last + 1)
        frame.pts, frame.time_base = self._last, _CLOCK
        self._encode(frame)

    def close(self) -> None:
        with self.file:
            self._encode(None)

    def _encode(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self._step  # only the last one's counts
            self.file.mux(packet)
