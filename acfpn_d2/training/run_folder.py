"""A run's ``OUTPUT_DIR``: who may write to it, and how its checkpoints are kept."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Weights, read_weights
from ..errors import InputError
from ..paths import absolute, atomic_write, make_folder

CONFIG = "config.yaml"
FINAL = "model_final"
BEST = "model_best"
_PERIODIC_KEPT = 3

Stamp = tuple[str, int]  # a file's name, and when it was written


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute(path)

    def checkpoint(self, name: str) -> Path:
        return self.path / f"{name}.pth"

    def checkpoints(self) -> frozenset[Stamp]:
        files = self.path.glob("model_*.pth")
        return frozenset((file.name, file.stat().st_mtime_ns) for file in files)

    def _numbered(self, stem: str = "model") -> list[tuple[int, Path]]:
        found = self.path.glob(f"{stem}_*.pth")
        matches = ((re.fullmatch(rf"{stem}_(\d+)", file.stem), file) for file in found)
        return sorted((int(match[1]), file) for match, file in matches if match)

    def latest(self) -> Weights | None:
        """The checkpoint with the most steps. ``last_checkpoint`` may lag it after a kill."""
        step, file = max(self._numbered() + self._numbered(FINAL), default=(-1, None))
        if self.checkpoint(FINAL).exists():
            final = read_weights(str(self.checkpoint(FINAL)))
            if final.steps_done > step:
                return final
        return read_weights(str(file)) if file else None

    def require_unused(self) -> None:
        if found := self.checkpoints():
            raise InputError(
                f"{self.path} already holds a run ({max(found)[0]}). Continue it with --resume, "
                "or give another OUTPUT_DIR."
            )

    def require_idle(self) -> None:
        if (self.path / ".lock").exists():
            with self.lock():
                pass

    def create(self) -> None:
        make_folder(self.path, "OUTPUT_DIR")

    @contextmanager
    def lock(self, name: str = ".lock", wait: bool = False) -> Iterator[None]:
        """Hold the folder for this process. The system lets go when the process dies."""
        self.create()
        with (self.path / name).open("w") as file:
            try:
                # lockf, not flock: loader workers would inherit a flock, and outlive a kill.
                fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise InputError(
                    f"Another run is training in {self.path}. Stop it, or give another OUTPUT_DIR."
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks
            yield

    def remove_partial_files(self) -> None:
        for leftover in self.path.glob(".*.partial"):
            leftover.unlink()

    def write_text(self, name: str, text: str) -> None:
        with atomic_write(self.path / name) as file:
            file.write(text.encode())

    def save(self, name: str, content: dict[str, Any]) -> Path:
        path = self.checkpoint(name)
        if name == FINAL and path.exists():  # a finished run was extended
            step = read_weights(str(path)).steps_done - 1
            path.rename(self.checkpoint(f"{FINAL}_{step:07d}"))
        with atomic_write(path) as file:
            torch.save(content, file)
        if name != BEST:
            self.write_text("last_checkpoint", path.name)  # for detectron2's own tools
        for _, old in self._numbered()[:-_PERIODIC_KEPT]:
            old.unlink()
        return path
