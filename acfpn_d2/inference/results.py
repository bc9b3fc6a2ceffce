"""``predictions.json``: valid after each image, and able to go on after any stop."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from ..paths import locked, require_free

RESULTS = "predictions.json"
_JOURNAL = ".unfinished"  # the job, and then a line for each file that is done
_END = b"\n]\n"


def require_free_or_unfinished(folder: Path) -> None:
    if not (folder / _JOURNAL).exists():
        require_free(folder, "--output")


class Results:
    """
    Attributes:
        done: the paths whose rows are all in the file, each with its problem or None.
    """

    def __init__(self, file: IO[bytes], journal: IO[str], finished: list[Any]) -> None:
        self._file, self._journal = file, journal
        self.done = {path: problem for path, problem, *_ in finished}
        counts: list[int] = finished[-1][2:] if finished else [0, 0, 0]
        self._size, self.images, self.detections = counts
        self._append(b"" if finished else b"[")

    def add(self, rows: Iterable[dict[str, Any]]) -> None:
        """One image's."""
        lines = list(map(json.dumps, rows))
        if lines:
            self._append(((",\n" if self.detections else "\n") + ",\n".join(lines)).encode())
        self.images += 1
        self.detections += len(lines)

    def finish(self, path: str, problem: str | None) -> None:
        entry = [path, problem, self._size, self.images, self.detections]
        self._journal.write("\n" + json.dumps(entry))
        self._journal.flush()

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
        for line in lines if (folder / RESULTS).exists() else ():
            with suppress(ValueError):  # a kill may have left half a line
                finished.append(json.loads(line))
        with (folder / RESULTS).open("r+b" if finished else "wb") as file:
            yield Results(file, journal, finished)
            os.fsync(file.fileno())
        (folder / _JOURNAL).unlink()
