"""Paths as users give them, and writing there without loss."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .errors import InputError

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def absolute(path: str | os.PathLike[str]) -> Path:
    """With ``~`` expanded. Links stay, as images are looked for beside the file that was named."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def path_end(path: str | os.PathLike[str], parts: int = 2) -> str:
    """A path's last parts, to show to others: the home folder's name is never among them."""
    whole, home = absolute(path), Path.home()
    shown = whole.relative_to(home if whole.is_relative_to(home) else whole.anchor)
    return "/".join(shown.parts[-parts:])


def walk_files(top: str, on_error: Callable[[OSError], None] | None = None) -> Iterator[str]:
    """A folder's files at any depth, in order of name, without the hidden ones."""
    visited = set()
    for folder, folders, files in os.walk(top, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # a link back up
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (os.path.join(folder, name) for name in sorted(files) if name[0] != ".")


def is_free(folder: Path) -> bool:
    """Whether writing there can overwrite nothing."""
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def require_free(folder: Path, role: str) -> None:
    if not is_free(folder):
        raise InputError(f"{role} {folder} is in use. Give a new or empty folder.")


def make_folder(folder: Path, role: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{role} {folder} can't be made: {error.strerror}.") from None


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


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[IO[str]]:
    """The file, open to append, for this process alone. The system lets go when the process dies.

    Args:
        refusal: the message if another process has it. Without one, wait for that process.
    """
    with path.open("a+") as file:
        try:
            # lockf, not flock: loader workers would inherit a flock, and outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0), 0, 0, os.SEEK_SET)
        except (BlockingIOError, PermissionError):
            raise InputError(refusal) from None
        except OSError:
            pass  # some cluster file systems have no locks
        yield file
