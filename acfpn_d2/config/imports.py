"""``--import``: other people's modules, which register parts or datasets and may add keys."""

import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

from detectron2.config import CfgNode

from ..errors import InputError


def import_modules(names: Iterable[str], cfg: CfgNode) -> None:
    """Import each module or ``.py`` file, and call its ``add_*_config`` functions on ``cfg``."""
    for name in names:
        file = Path(name).expanduser()
        folder, module_name = (file.parent, file.stem) if file.suffix == ".py" else (Path(), name)
        if str(folder.absolute()) not in sys.path:
            sys.path.append(str(folder.absolute()))
        try:
            module = import_module(module_name)
        except ModuleNotFoundError as error:
            raise InputError(f"--import {name}: there is no module {error.name}.") from None
        if file.suffix == ".py" and Path(module.__file__ or "").resolve() != file.resolve():
            raise InputError(f"--import {name}: another module is named {file.stem}. Rename yours.")
        for attribute, add_keys in vars(module).items():
            if fnmatchcase(attribute, "add_*_config"):
                add_keys(cfg)
