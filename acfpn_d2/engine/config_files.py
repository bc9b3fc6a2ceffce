"""Reading a config file and ``KEY VALUE`` pairs, and noting which of them set which key."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..config import assign, default_config, find_config, flatten, require_known
from ..errors import InputError


def read_config(
    config_file: str, pairs: Sequence[str], extra: Mapping[str, Any]
) -> tuple[CfgNode, list[dict[str, Any]]]:
    """The config, and its layers: the keys of each file, base first, then the command line's.

    Args:
        extra: more values from the command line, already parsed.
    """
    cfg = default_config()
    layers = []
    if config_file:
        file = Path(config_file).expanduser()
        # Not a folder: a run's OUTPUT_DIR is often named after its config.
        layers = _merge_file(
            cfg, file if file.exists() and not file.is_dir() else find_config(config_file)
        )
    if len(pairs) % 2:
        raise InputError(
            f"Settings come as KEY VALUE pairs, but one is cut short in {list(pairs)}."
        )
    for key, text in zip(pairs[::2], pairs[1::2], strict=True):
        _merge_pair(cfg, key, text)
    if twice := [key for key in extra if key in pairs[::2]]:
        raise InputError(f"{twice[0]} is set by a flag too. Give one of them.")
    assign(cfg, extra)
    values = flatten(cfg)
    return cfg, [*layers, {key: values[key] for key in (*pairs[::2], *extra)}]


def _merge_file(cfg: CfgNode, file: Path) -> list[dict[str, Any]]:
    try:
        layers = _layers(file)
        for layer in layers:
            require_known(cfg, layer, f"{file}: ")
        cfg.merge_from_file(str(file), allow_unsafe=False)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"--config-file {error.filename}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, AssertionError) as error:
        raise InputError(f"{file} is not a valid config: {error}") from None
    return layers


def _layers(file: Path) -> list[dict[str, Any]]:
    content = yaml.load(file.read_bytes(), yaml.BaseLoader)  # every value stays text
    if not isinstance(content, dict):
        raise InputError(f"{file} is not a YAML config.")
    base = content.pop("_BASE_", None)
    return [*(_layers(file.parent / os.path.expanduser(base)) if base else []), flatten(content)]


def _merge_pair(cfg: CfgNode, key: str, text: str) -> None:
    require_known(cfg, [key])
    current = flatten(cfg)[key]
    if isinstance(current, str):  # yacs would take a folder named 2024 for a number
        assign(cfg, {key: "" if text in ("''", '""') else text})
        return
    try:
        cfg.merge_from_list([key, float(text) if isinstance(current, float) else text])
    except ValueError:
        raise InputError(f"{key} is {text!r}, but must be a value like {current!r}.") from None
