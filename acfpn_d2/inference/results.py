"""``predictions.json``: valid after each image, and able to go on after any stop."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from ..paths import locked, require_free
from .handover import Entry

RESULTS = "predictions.json"
_JOURNAL = ".unfinished"  # the job, and then a line for each file that is done
_ENTRIES = ".entries"  # a line for each image or frame, until the job is finished
_END = b"\n]\n"


def require_free_or_unfinished(folder: Path) -> None:
    if not (folder / _JOURNAL).exists():
        require_free(folder, "--output")


class Results:
    """
    Attributes:
        done: the paths whose rows are all in the file, each with its problem or None.
        images: how many there are so far. ``frames`` of them are of videos, or pages.
    """

    def __init__(
        self, file: IO[bytes], entries: IO[bytes], journal: IO[str], finished: list[Any]
    ) -> None:
        self._file, self._entries, self._journal = file, entries, journal
        self.done = {path: problem for path, problem, *_ in finished}
        counts: list[int] = finished[-1][2:] if finished else [0] * 5
        self._size, entries_size, self.images, self.frames, self.detections = counts
        entries.truncate(entries_size)
        self._append(b"" if finished else b"[")

    def add(self, rows: Iterable[dict[str, Any]], entry: Entry) -> None:
        """One image's."""
        lines = list(map(json.dumps, rows))
        if lines:
            self._append(((",\n" if self.detections else "\n") + ",\n".join(lines)).encode())
        self._entries.write(f"{json.dumps(entry)}\n".encode())
        self._entries.flush()
        self.images += 1
        self.frames += entry["frame"] is not None
        self.detections += len(lines)

    def finish(self, path: str, problem: str | None) -> None:
        sizes = self._size, self._entries.seek(0, os.SEEK_END)
        line = [path, problem, *sizes, self.images, self.frames, self.detections]
        self._journal.write("\n" + json.dumps(line))
        self._journal.flush()

    def entries(self) -> Iterator[Entry]:
        with open(self._entries.name, "rb") as file:
            yield from map(json.loads, file)

    def _append(self, content: bytes) -> None:
        """Over the list's end, in one write. If the disk is full, the end is put back."""
        descriptor, ended, written = self._file.fileno(), content + _END, 0
        try:
            while written < len(ended):
                written += os.pwrite(descriptor, ended[written:], self._size + written)
            self._size += len(content)
        finally:
            os.pwrite(descriptor, _END, self._size)
            os.ftruncate(descriptor, self._size + len(_END))


@contextmanager
def open_results(folder: Path, job: Any) -> Iterator[Results]:
    """Begin the folder's results, or take them up. If the block ends well, the job is finished.

    Args:
        job: whatever bears on the results, for JSON. Only the same job may go on.
    """
    busy = f"Another command is writing to {folder}."
    with locked(folder / _JOURNAL, busy) as journal:
        journal.seek(0)
        header, *lines = journal.read().split("\n")
        if header and header != json.dumps(job):
            raise InputError(
                f"--output {folder} holds an unfinished job with other inputs, weights or options. "
                "Repeat that command to finish it, or give a new folder."
            )
        if not header:
            journal.write(json.dumps(job))
            journal.flush()
        finished = []
        is_whole = (folder / RESULTS).exists() and (folder / _ENTRIES).exists()
        for line in lines if is_whole else ():
            with suppress(ValueError):  # a kill may have left half a line
                finished.append(json.loads(line))
        if not is_whole:  # the job starts again
            journal.truncate(len(json.dumps(job)))
        with (
            (folder / RESULTS).open("r+b" if finished else "wb") as file,
            (folder / _ENTRIES).open("ab") as entries,
        ):
            yield Results(file, entries, journal, finished)
            os.fsync(file.fileno())
        (folder / _JOURNAL).unlink()
        (folder / _ENTRIES).unlink()
