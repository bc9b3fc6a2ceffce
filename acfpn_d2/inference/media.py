"""The images and videos that a command was given, and a name of its own for each one's picture."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from ..data.locate import common_folder, is_image
from ..errors import InputError
from ..paths import absolute, walk_files

_VIDEO = re.compile(
    r"\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|m?ts|m2ts?|vob|mxf|ogv|dv|asf|wmv|flv|3g[p2]|h?26[45]|hevc)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    """``path`` is as the user gave it. ``picture`` is relative to the output folder."""

    path: str
    picture: PurePath

    @property
    def is_video(self) -> bool:
        return self.picture.suffix == ".mp4"


def find_sources(
    inputs: Iterable[str], problems: list[str], without: Path | None = None
) -> list[Source]:
    """Files as given, and folders' images and videos at any depth, in order of name, each once.

    Args:
        problems: gets a message for each input or folder that gives nothing.
        without: a folder to pass over, as it has a stopped job's own pictures.
    """
    sources: list[Source] = []
    seen: set[str] = set()
    taken: set[str] = set()
    for given in map(os.path.expanduser, inputs):
        found = [(given, os.path.basename(given))]
        if os.path.isdir(given):
            found = [(path, os.path.relpath(path, given)) for path in _walk(given, problems)]
            if not found:
                problems.append(f"{given} holds no images or videos.")
        elif not os.path.exists(given):
            problems.append(f"{given} does not exist.")
            continue
        for path, relative in found:
            real = os.path.realpath(path)
            if real not in seen and not (without and Path(real).is_relative_to(without.resolve())):
                seen.add(real)
                sources.append(Source(path, _free_name(PurePath(relative), taken)))
    if not sources:
        raise InputError(" ".join(problems))
    return sources


def image_root(sources: Sequence[Source]) -> Path:
    """The folder that was given or, of several inputs, the nearest that holds them all."""
    stills = [source for source in sources if not source.is_video] or sources
    return common_folder({str(absolute(s.path).parents[len(s.picture.parts) - 1]) for s in stills})


def _walk(top: str, problems: list[str]) -> Iterator[str]:
    def note(error: OSError) -> None:
        problems.append(f"{error.filename} can't be read: {error.strerror}.")

    return (path for path in walk_files(top, note) if is_image(path) or _VIDEO.search(path))


def _free_name(relative: PurePath, taken: set[str]) -> PurePath:
    suffix = ".mp4" if _VIDEO.search(relative.name) else ".jpg"
    name, number = relative.with_suffix(suffix), 1
    while str(name).casefold() in taken:  # some file systems ignore case
        number += 1
        name = relative.with_name(f"{relative.stem}-{number}{suffix}")
    taken.add(str(name).casefold())
    return name
