"""Finding and reading YAML configs.

yacs would decode them by the locale, take an empty key for None and a folder named 2024 for a
number, and let a repeated section replace the first.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from .values import hint, parse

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


def read_layers(
    file: Path, known: Mapping[str, Any], above: tuple[Path, ...] = ()
) -> list[tuple[Path, dict[str, Any]]]:
    """Each file of a ``_BASE_`` chain with the values that it sets, base first.

    Args:
        known: the keys that a file may set, each with a value of its type.
    """
    if file.resolve() in above:
        raise InputError(f"{file} is its own _BASE_.")
    try:
        bases, values = _read_file(file, known)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{file}: {error}") from None
    layers, chain = [], (*above, file.resolve())
    for base in bases:
        layers += read_layers(file.parent / Path(base).expanduser(), known, chain)
    return [*layers, (file, values)]


def _read_file(file: Path, known: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    loader = yaml.SafeLoader(file.read_bytes())
    if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
        raise InputError("it is not a YAML config.")
    nodes, values = dict(_leaves(loader, root)), {}
    bases = _texts(nodes.pop("_BASE_")) if "_BASE_" in nodes else []
    for key, node in nodes.items():
        value = loader.construct_object(node, deep=True)
        if key == "MODEL.CLASS_NAMES" and isinstance(value, list):
            value = _texts(node)  # a class may be named no, or 007
        elif isinstance(known.get(key), str) and not isinstance(value, list | None):
            value = node.value
        try:
            values[key] = parse(key, value, known)
        except InputError:
            # Only a config that a program saved has this key. It opens whole, with whatever keys
            # and types that program or its detectron2 had.
            if "GLOBAL.HACK" not in nodes:
                raise
            values[key] = value
    return bases, values


def _leaves(
    loader: yaml.SafeLoader, section: yaml.MappingNode, prefix: str = ""
) -> Iterator[tuple[str, yaml.Node]]:
    names = [name.value for name, _ in section.value]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{prefix}{repeated[0]} stands twice. Merge the two.")
    loader.flatten_mapping(section)  # YAML's <<
    for name, node in section.value:
        if isinstance(node, yaml.MappingNode):
            yield from _leaves(loader, node, f"{prefix}{name.value}.")
        elif node.tag.endswith(":null") and not node.value:
            raise InputError(
                f'{prefix}{name.value} has no value. Give it one ("" is no text), or remove it.'
            )
        else:
            yield f"{prefix}{name.value}", node


def _texts(node: yaml.Node) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [str(item.value) for item in items]
