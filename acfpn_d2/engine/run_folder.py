"""A run's ``OUTPUT_DIR``: who may write to it, and how its checkpoints are kept."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from ..errors import InputError
from ..paths import make_folder
from .weights import read_weights

FINAL = "model_final"
BEST = "model_best"
_PERIODIC_KEPT = 3


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes ``path``'s place only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def checkpoint(self, name: str) -> Path:
        return self.path / f"{name}.pth"

    def _numbered(self, stem: str = "model") -> list[tuple[int, Path]]:
        found = self.path.glob(f"{stem}_*.pth")
        matches = ((re.fullmatch(rf"{stem}_(\d+)", file.stem), file) for file in found)
        return sorted((int(match[1]), file) for match, file in matches if match)

    def latest(self) -> Path | None:
        """The checkpoint with the most steps. ``last_checkpoint`` may lag it after a kill."""
        numbered = sorted(self._numbered() + self._numbered(FINAL))
        final = self.checkpoint(FINAL)
        if final.exists() and (not numbered or _iteration(final) >= numbered[-1][0]):
            return final
        return numbered[-1][1] if numbered else None

    def require_unused(self) -> None:
        if found := sorted(self.path.glob("model_*.pth")):
            raise InputError(
                f"{self.path} already holds a run ({found[-1].name}). Continue it with --resume, "
                "or give another OUTPUT_DIR."
            )

    def create(self) -> None:
        make_folder(self.path, "OUTPUT_DIR")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder for this process. The system lets go when the process dies."""
        self.create()
        with (self.path / ".lock").open("w") as file:
            try:
                # lockf, not flock: loader workers would inherit a flock, and outlive a kill.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise InputError(
                    f"Another run is training in {self.path}. Stop it, or give another OUTPUT_DIR."
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            yield

    def write_text(self, name: str, text: str) -> None:
        with atomic_write(self.path / name) as file:
            file.write(text.encode())

    def save(self, name: str, content: dict[str, Any]) -> Path:
        path = self.checkpoint(name)
        if name == FINAL and path.exists():  # a finished run was extended
            path.rename(self.checkpoint(f"{FINAL}_{_iteration(path):07d}"))
        with atomic_write(path) as file:
            torch.save(content, file)
        if name != BEST:
            self.write_text("last_checkpoint", path.name)  # for detectron2's own tools
        for _, old in self._numbered()[:-_PERIODIC_KEPT]:
            old.unlink()
        return path


def _iteration(checkpoint: Path) -> int:
    return read_weights(str(checkpoint)).extras.get("iteration", -1)
