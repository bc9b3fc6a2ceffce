"""The configs that come with the package."""

import os
from pathlib import Path

from ..errors import InputError
from .values import hint

_PACKAGE = Path(__file__).parent.parent
# An installed package holds the configs; a checkout keeps them at its top level.
CONFIG_DIR = next(d for d in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if d.is_dir())
# Listed, as the users of a checkout keep files of their own in that folder too.
SHIPPED = (CONFIG_DIR / "shipped.txt").read_text().split()


def find_config(name: str) -> Path:
    """The shipped config at that place under ``configs/``. A bare name may lack its folder."""
    place = name.removeprefix("configs/").removesuffix(".yaml")
    for known in SHIPPED:
        if known == place or Path(known).name == name:
            return CONFIG_DIR / f"{known}.yaml"
    raise InputError(f"No file or shipped config is named {name}.{hint(place, SHIPPED)}")


def locate(config: str | os.PathLike[str]) -> Path:
    """A file, or else a shipped config by its name. What ends in .yaml can only be a file."""
    file = Path(config).expanduser()
    # Not a folder: a run's OUTPUT_DIR is often named after its config.
    if file.exists() and not file.is_dir():
        return file
    if file.suffix in (".yaml", ".yml"):
        raise InputError(
            f"There is no file named {config}. Shipped configs go by their names, without .yaml."
            + hint(file.stem, SHIPPED)
        )
    return find_config(os.fspath(config))


def is_shipped(file: Path) -> bool:
    """By name and content, so that a checkout's files count beside an installed package."""
    twins = [CONFIG_DIR / f"{name}.yaml" for name in SHIPPED if Path(name).name == file.stem]
    return any(twin.read_bytes().split() == file.read_bytes().split() for twin in twins)
