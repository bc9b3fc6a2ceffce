"""A config's values by dotted key, and in the types that their keys have."""

import difflib
import os
from ast import literal_eval
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from detectron2.config import CfgNode

from ..errors import InputError


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config's values by dotted key. Tuples become lists, as they do in a saved config."""
    flat: dict[str, Any] = {}
    for name, value in node.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = _with_lists(value)
    return flat


def _with_lists(value: Any) -> Any:
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value


def assign(cfg: CfgNode, values: Mapping[str, Any]) -> None:
    """Set dotted keys, in a frozen config too. Text stays text: ``merge_from_list`` parses it."""
    for key, value in values.items():
        *sections, name = key.split(".")
        node = cfg
        for section in sections:
            node = node.setdefault(section, CfgNode())
        is_tuple = isinstance(node.get(name), tuple) and isinstance(value, list)
        node[name] = tuple(value) if is_tuple else value


def parse(key: str, given: Any, known: Mapping[str, Any]) -> Any:
    """``given``, which may be text, in the type of the key's value in ``known``."""
    if key not in known:
        raise InputError(f"{key} is not a setting.{hint(key, known)}")
    model = known[key]
    if isinstance(model, str) and isinstance(given, str | os.PathLike):
        # Not parsed: a folder may be named 2024.
        return "" if given in ("''", '""') else os.fspath(given)
    value = _with_lists(_literal(given))
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if type(model) is float and (is_number or value == "inf"):
        return float(value)
    if type(model) is int and is_number and isinstance(value, Integral):
        return int(value)
    if model is None or type(value) is type(model):
        return list(map(str, value)) if key.endswith("_NAMES") else value
    raise InputError(f"{key} is {given!r}, but must be a value like {model!r}.")


def _literal(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            return literal_eval(value)
    return value


def each_once(settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The settings by key. A key with two values is refused, as one of them would be ignored."""
    found: dict[str, Any] = {}
    for key, value in settings:
        if str(found.setdefault(key, value)) != str(value):
            raise InputError(f"{key} is set twice, to {found[key]!r} and {value!r}. Give one.")
    return found


def describe(values: Mapping[str, Any]) -> str:
    """``KEY value, KEY value``, for messages."""
    return ", ".join(f"{key} {value}" for key, value in values.items())


def hint(wanted: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(wanted, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""
