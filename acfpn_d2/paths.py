"""Paths as users give them."""

import os
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> Path:
    """With ``~`` expanded. Links stay, as images are looked for beside the file that was named."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def is_free(folder: Path) -> bool:
    """Whether writing there can overwrite nothing."""
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
