"""One run of ``acfpn predict``: a thread reads, the caller's runs the model, and a third writes."""

import json
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..data.drawing import draw_map, draw_objects, side_by_side
from ..data.images import as_photo
from ..errors import InputError
from ..paths import atomic_write
from ..signals import StopRequest, handling_stop_signals
from .detections import Detections
from .media import Source
from .predictor import Predictor
from .video import VideoReader, VideoWriter

logger = logging.getLogger(__name__)

RESULTS = "predictions.json"
_WAITING = 2  # frames held before the model, and after it
_MAP_TITLES = {"cem": "CEM", "cnam": "CnAM", "cxam": "CxAM"}


@dataclass
class _Frame:
    source: Source
    photo: Image.Image
    inputs: list[dict[str, Any]]  # one for each model, as is `found`
    number: int | None = None  # in a video
    fps: float = 0
    found: list[Detections] = field(default_factory=list)
    maps: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class PredictionJob:
    """
    Attributes:
        models: each with its title. The first one's results are saved; a second is only drawn.
        problems: gets a message for each file that was skipped.
    """

    models: Sequence[tuple[str, Predictor]]
    output: Path
    attention: bool = False
    pictures: bool = True
    problems: list[str] = field(default_factory=list)
    images: int = 0
    detections: int = 0
    _video: tuple[Source, VideoWriter] | None = None

    def run(self, sources: Sequence[Source]) -> None:
        """After SIGTERM or Ctrl-C, the results so far are saved, and ``SystemExit`` is raised."""
        stop = StopRequest()
        with handling_stop_signals(stop), atomic_write(self.output / RESULTS) as file:
            file.write(b"[")
            with ExitStack() as stack:
                stack.callback(self._close_video)
                progress = stack.enter_context(
                    tqdm(total=len(sources), unit="image", mininterval=0.5)
                )
                reader, writer = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
                frames = self._read(sources, progress)
                ahead = deque(reader.submit(next, frames, None) for _ in range(_WAITING))
                behind: deque[Future[None]] = deque()
                while not stop.number and (frame := ahead.popleft().result()):
                    ahead.append(reader.submit(next, frames, None))
                    self._detect(frame)
                    behind.append(writer.submit(self._write, frame, file))
                    if len(behind) > _WAITING:
                        behind.popleft().result()
                    progress.update()
                for writing in behind:
                    writing.result()
            file.write(b"\n]\n")
        if stop.number:
            logger.info(f"Stopped after {self.images} images. They are in {self.output / RESULTS}")
            stop.exit()

    def _read(self, sources: Sequence[Source], progress: tqdm) -> Iterator[_Frame]:
        def frame(source: Source, photo: Image.Image, *place: Any) -> _Frame:
            return _Frame(source, photo, [model.prepare(photo) for _, model in self.models], *place)

        for source in sources:
            try:
                if source.is_video:
                    video = VideoReader(source.path)
                    progress.total += video.length - 1
                    for number, photo in enumerate(video):
                        yield frame(source, photo, number, video.fps)
                else:
                    yield frame(source, as_photo(source.path))
            except InputError as error:
                if not source.is_video:  # a video's frames are already counted
                    progress.total -= 1
                self.problems.append(str(error))

    def _detect(self, frame: _Frame) -> None:
        for (_, model), prepared in zip(self.models, frame.inputs, strict=True):
            frame.found.append(model.detect(prepared))
        if self.attention:
            frame.maps = self.models[0][1].maps(frame.inputs[0])

    def _write(self, frame: _Frame, file: IO[bytes]) -> None:
        self.images += 1
        pairs = zip(self.models, frame.found, strict=True)
        rows = [list(model.rows(found, self.images)) for (_, model), found in pairs]
        origin: dict[str, Any] = {"file_name": frame.source.path}
        if frame.number is not None:
            origin["frame"] = frame.number
        for row in rows[0]:
            separator = ",\n" if self.detections else "\n"
            file.write((separator + json.dumps(row | origin)).encode())
            self.detections += 1
        if self.pictures:
            path = self.output / frame.source.picture
            try:
                self._save(self._draw(frame, rows), frame, path)
            except OSError as error:
                problem = f"{path} can't be written: {error}."
                if problem not in self.problems:  # a video fails in each frame
                    self.problems.append(problem)

    def _draw(self, frame: _Frame, rows: list[list[dict[str, Any]]]) -> Image.Image:
        titles = [title for title, _ in self.models] if len(rows) > 1 else ["detections"]
        drawn = [(t, draw_objects(frame.photo, own)) for t, own in zip(titles, rows, strict=True)]
        if not frame.maps:
            return side_by_side(drawn, columns=2) if len(drawn) > 1 else drawn[0][1]

        def panel(name: str, scale: Sequence[Tensor]) -> tuple[str, Image.Image]:
            low, high = min(x.min().item() for x in scale), max(x.max().item() for x in scale)
            title = " + ".join(_MAP_TITLES[part] for part in name.split("+"))
            title += "" if name.startswith("cem") else " gate"
            picture = draw_map(frame.photo, frame.maps[name].numpy(), low, high)
            return f"{title} ({low:.3g} to {high:.3g})", picture

        # The responses share one scale, so that their differences show.
        responses = {name: x for name, x in frame.maps.items() if name.startswith("cem")}
        top = [("photo", frame.photo), *(panel(name, [*responses.values()]) for name in responses)]
        gates = [panel(name, [x]) for name, x in frame.maps.items() if name not in responses]
        return side_by_side([*top, *drawn, *gates], columns=len(top))

    def _save(self, picture: Image.Image, frame: _Frame, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if frame.number is None:
            picture.save(path, quality=90)
            return
        if self._video is None or self._video[0] is not frame.source:
            self._close_video()
            self._video = frame.source, VideoWriter(path, frame.fps, picture.size)
        self._video[1].write(picture)

    def _close_video(self) -> None:
        if self._video is not None:
            self._video[1].close()
            self._video = None
