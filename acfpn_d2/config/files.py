"""Reading YAML configs.

yacs would decode them by the locale, take an empty key for None and a folder named 2024 for a
number, and let a repeated section replace the first.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from .values import parse

_NULL = "tag:yaml.org,2002:null"


def read_layers(file: Path, known: Mapping[str, Any]) -> list[tuple[Path, dict[str, Any]]]:
    """Each file of a ``_BASE_`` chain with the values that it sets, base first.

    Args:
        known: the keys that a file may set, each with a value of its type.
    """
    try:
        loader = yaml.SafeLoader(file.read_bytes())
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError("it is not a YAML config.")
        nodes = dict(_leaves(loader, root))
        base = nodes.pop("_BASE_", None)
        values = {key: _value(loader, key, node, known, nodes) for key, node in nodes.items()}
        bases = [Path(name).expanduser() for name in _texts(base)] if base else []
        below = [layer for name in bases for layer in read_layers(file.parent / name, known)]
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    except RecursionError:
        raise InputError("it is its own _BASE_.") from None
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{file}: {error}") from None
    return [*below, (file, values)]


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
        elif node.tag == _NULL and not node.value:
            raise InputError(
                f'{prefix}{name.value} has no value. Give it one ("" is no text), or remove it.'
            )
        else:
            yield f"{prefix}{name.value}", node


def _value(
    loader: yaml.SafeLoader,
    key: str,
    node: yaml.Node,
    known: Mapping[str, Any],
    siblings: Mapping[str, Any],
) -> Any:
    value = loader.construct_object(node, deep=True)
    if isinstance(known.get(key), str) and isinstance(node, yaml.ScalarNode) and value is not None:
        value = node.value
    elif key == "MODEL.CLASS_NAMES" and isinstance(node, yaml.SequenceNode):
        value = _texts(node)  # a class may be named no, or 007
    try:
        return parse(key, value, known)
    except InputError:
        # Only a config that a program saved has this key. It opens whole, with whatever keys and
        # types that program or its detectron2 had.
        if "GLOBAL.HACK" in siblings:
            return value
        raise


def _texts(node: yaml.Node) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [str(item.value) for item in items]
