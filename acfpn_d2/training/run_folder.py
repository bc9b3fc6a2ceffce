"""A run's ``OUTPUT_DIR``: who may write to it, and how its checkpoints are kept."""

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Weights, read_weights
from ..errors import InputError
from ..paths import FULL_DISK, absolute, atomic_write, locked, make_folder

CONFIG = "config.yaml"
HELD_OUT_LIST = "val_split.txt"
FINAL = "model_final"
BEST = "model_best"
_PERIODIC_KEPT = 3
_WRITE_ERRORS = (*FULL_DISK, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT, errno.ESTALE)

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
            with self.naming_write_errors(), self.lock():
                pass

    def create(self) -> None:
        make_folder(self.path, "OUTPUT_DIR")

    def lock(self) -> AbstractContextManager[Any]:
        """Hold the folder for this process's training."""
        self.create()
        refusal = f"Another run is training in {self.path}. Stop it, or give another OUTPUT_DIR."
        return locked(self.path / ".lock", refusal)

    def turn(self, task: str) -> AbstractContextManager[Any]:
        """Wait until no other process is at this task here."""
        self.create()
        return locked(self.path / f".{task}.lock")

    @contextmanager
    def naming_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            elsewhere = (
                error.filename and self.path not in Path(os.fsdecode(error.filename)).parents
            )
            if elsewhere or error.errno not in _WRITE_ERRORS:
                raise
            cause = "it was deleted" if error.errno == errno.ENOENT else error.strerror
            latest = self.latest()
            kept = (
                f"The last good checkpoint is {latest.source}" if latest else "It has no checkpoint"
            )
            raise InputError(
                f"OUTPUT_DIR {self.path} can't be written: {cause}.\n{kept}."
            ) from error

    def remove_partial_files(self) -> None:
        for leftover in self.path.glob(".*.partial"):
            leftover.unlink()

    def write_text(self, name: str, text: str) -> None:
        with atomic_write(self.path / name) as file:
            file.write(text.encode(errors="surrogateescape"))  # a path may not be UTF-8

    def save(self, name: str, content: dict[str, Any]) -> Path:
        path = self.checkpoint(name)
        with atomic_write(path) as file:
            file.write(_packed(content))
            if name == FINAL and path.exists():  # a finished run was extended
                step = read_weights(str(path)).steps_done - 1
                path.rename(self.checkpoint(f"{FINAL}_{step:07d}"))
        if name != BEST:
            self.write_text("last_checkpoint", path.name)  # for detectron2's own tools
        for _, old in self._numbered()[:-_PERIODIC_KEPT]:
            old.unlink()
        return path

    def amend(self, name: str, entries: dict[str, Any]) -> None:
        """Add entries to a checkpoint."""
        path = self.checkpoint(name)
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
        if any(content.get(key) != value for key, value in entries.items()):
            with atomic_write(path) as file:
                file.write(_packed(content | entries))


def _packed(content: dict[str, Any]) -> memoryview:
    torch.save(content, packed := io.BytesIO())  # to a file, it would hide a full disk's error
    return packed.getbuffer()
