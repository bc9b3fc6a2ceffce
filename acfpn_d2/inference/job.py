"""One run of ``acfpn predict``: a thread reads, the caller's runs the model, and a third writes."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..data.drawing import draw_map, draw_objects, save_drawing, side_by_side
from ..data.images import read_pages
from ..data.tiling import tile_side
from ..errors import InputError
from ..paths import FULL_DISK
from ..signals import StopRequest, handling_stop_signals
from .detections import Detections
from .handover import entry_of, write_counts, write_labels
from .media import Source, image_root
from .predictor import Predictor
from .results import RESULTS, Results, open_results
from .video import VideoReader, VideoWriter

logger = logging.getLogger(__name__)

_WAITING = 2  # frames held before the model, and after it
_MAP_TITLES = {"cem": "CEM", "cnam": "CnAM", "cxam": "CxAM"}


@dataclass
class _Frame:
    source: Source
    photo: Image.Image
    inputs: list[dict[str, Any]]  # one for each model, as is `found`
    number: int | None = None  # in a video, or a file of several pages
    time: float = 0
    rate: float = 0
    found: list[Detections] = field(default_factory=list)
    maps: dict[str, Tensor] = field(default_factory=dict)


class _End(NamedTuple):
    """Follows a source's last frame."""

    source: Source
    problem: str | None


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
    _video: VideoWriter | None = None

    def run(self, sources: Sequence[Source], identity: Any = None) -> Results:
        """After any stop, a job of the same ``identity`` goes on from the finished files."""
        stop = StopRequest()
        try:
            with handling_stop_signals(stop), open_results(self.output, identity) as results:
                if results.done:
                    logger.info(f"Going on after {len(results.done):,} finished files")
                    self.problems += filter(None, results.done.values())
                self._work([one for one in sources if one.path not in results.done], results, stop)
                model = self.models[0][1]
                write_counts(self.output, results.entries(), model.class_names)
                write_labels(self.output, results.entries, model, image_root(sources))
                if stop.number:
                    where = f"They are in {self.output / RESULTS}. The same command goes on."
                    logger.info(f"Stopped after {results.images:,} images. {where}")
                    stop.exit()
        except OSError as error:
            raise InputError(
                f"--output {self.output} can't be written: {error.strerror or error}. What is "
                "finished stays there, and the same command goes on from it."
            ) from error
        return results

    def _work(self, sources: Sequence[Source], results: Results, stop: StopRequest) -> None:
        with ExitStack() as stack:
            stack.callback(self._close_video)
            progress = stack.enter_context(tqdm(total=len(sources), unit="image", mininterval=0.5))
            reader, writer = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
            items = self._read(sources, progress)
            # A photo that needs tiles may take hundreds of megabytes. An end follows each.
            held = 2 * (1 if any(tile_side(model.cfg) for _, model in self.models) else _WAITING)
            ahead = deque(reader.submit(next, items, None) for _ in range(held))
            behind: deque[Future[None]] = deque()
            while not stop.number and (item := ahead.popleft().result()):
                ahead.append(reader.submit(next, items, None))
                if isinstance(item, _Frame):
                    with suppress(SystemExit), stop.at_once():  # its tiles may take minutes
                        self._detect(item)
                    if stop.number:
                        break
                    progress.update()
                earlier = behind[-1] if behind else None
                behind.append(writer.submit(self._write, item, results, earlier))
                if len(behind) > held:
                    behind.popleft().result()
            for writing in behind:
                writing.result()

    def _read(self, sources: Sequence[Source], progress: tqdm) -> Iterator[_Frame | _End]:
        def frame(source: Source, photo: Image.Image, *place: Any) -> _Frame:
            return _Frame(source, photo, [model.prepare(photo) for _, model in self.models], *place)

        keep_contrast = self.models[0][1].cfg.INPUT.KEEP_CONTRAST
        for source in sources:
            try:
                if source.is_video:
                    video = VideoReader(source.path)
                    progress.total += video.length - 1
                    for number, (photo, time) in enumerate(video):
                        yield frame(source, photo, number, time, video.rate)
                else:
                    for number, (photo, count) in enumerate(read_pages(source.path, keep_contrast)):
                        progress.total += bool(number)
                        yield frame(source, photo, number if count > 1 else None)
            except InputError as error:
                named = source.path in str(error)
                yield _End(source, str(error) if named else f"{source.path}: {error}")
            else:
                yield _End(source, None)

    def _detect(self, frame: _Frame) -> None:
        for (_, model), prepared in zip(self.models, frame.inputs, strict=True):
            frame.found.append(model.detect(prepared))
        if self.attention:
            frame.maps = self.models[0][1].maps(frame.inputs[0])

    def _write(self, item: _Frame | _End, results: Results, earlier: Future[None] | None) -> None:
        if earlier is not None:  # nothing may count as finished behind a write that failed
            earlier.result()
        if isinstance(item, _End):
            self._close_video()
            results.finish(item.source.path, item.problem)
            self.problems += filter(None, [item.problem])
            return
        pairs = zip(self.models, item.found, strict=True)
        rows = [list(model.rows(found, results.images + 1)) for (_, model), found in pairs]
        origin: dict[str, Any] = {"file_name": item.source.path}
        if item.number is not None:
            origin["frame"] = item.number
        entry = entry_of(item.found[0], rows[0], item.source.path, item.number)
        results.add((row | origin for row in rows[0]), entry)
        if self.pictures:
            path = self.output / item.source.picture
            try:
                self._save(self._draw(item, rows), item, path)
            except (OSError, ValueError) as error:  # such as a name or a size that is too large
                if getattr(error, "errno", None) in FULL_DISK:
                    raise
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
        if frame.source.is_video:
            self._video = self._video or VideoWriter(path, frame.rate, picture.size)
            self._video.write(picture, frame.time)
        else:
            page = "" if frame.number is None else f".{frame.number:04}"
            save_drawing(picture, path.with_stem(path.stem + page))

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            with suppress(ValueError):  # it could not be encoded, which is a problem already
                video.close()
