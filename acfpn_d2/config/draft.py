"""A config on its way to being final, which knows who set each value."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, auto
from functools import cache
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..errors import InputError
from .files import find_config, is_shipped, locate, read_layers
from .imports import import_modules
from .keys import default_config
from .values import assign, describe, flatten, parse

logger = logging.getLogger(__name__)

type Config = str | os.PathLike[str] | CfgNode


class Origin(IntEnum):
    """Who set a value. The later in this list, the more surely it is meant for this run."""

    DEFAULT = auto()
    SHIPPED = auto()
    CHECKPOINT = auto()
    FILE = auto()  # the user's own YAML
    RUN = auto()  # a program's config, or the one in the run's own folder
    TYPED = auto()  # the command line, or a call's settings


class Draft:
    """The only way in which a config is changed after it is read. ``cfg`` is frozen throughout.

    Args:
        config: a file, a shipped config's name, a program's config, or "" for the defaults.
        imports: ``--import``'s modules.
        origin: of the values of files that are not shipped.

    Attributes:
        shipped: the values that shipped files gave, even those replaced since.
    """

    def __init__(
        self, config: Config = "", imports: Sequence[str] = (), origin: Origin = Origin.FILE
    ) -> None:
        self.cfg = default_config()
        import_modules(imports, self.cfg)
        self._origins: dict[str, Origin] = {}
        self.shipped: dict[str, Any] = {}
        self.has_config = isinstance(config, CfgNode)
        if isinstance(config, CfgNode):
            defaults, self.cfg = self.values(), config.clone()
            self._origins = dict.fromkeys(flatten(config), Origin.RUN)
            self.declare(defaults, Origin.DEFAULT)
        elif config:
            self.read(locate(config), origin)
        self.cfg.freeze()

    def read(self, config: Path, origin: Origin = Origin.FILE) -> None:
        self.has_config = True
        for file, values in read_layers(config, self.values()):
            if shipped := is_shipped(file):
                self.shipped.update(values)
            self.put(values, Origin.SHIPPED if shipped else origin)

    def values(self) -> dict[str, Any]:
        return flatten(self.cfg)

    def origin(self, key: str) -> Origin:
        return self._origins.get(key, Origin.DEFAULT)

    def is_chosen(self, key: str) -> bool:
        """Whether the user set the key.

        A program's config, or a dump of one, sets every key. There, the shipped base's value counts
        as not set.
        """
        if self._is_of_whole_config(key):
            return self.values()[key] != _shipped_values("base_fpn")[key]
        return self.origin(key) >= Origin.FILE

    def count_as_shipped(self, config: str, keys: Iterable[str]) -> None:
        """Of a program's config, or a dump of one: the values that are still that ``config``'s."""
        values, shipped = self.values(), _shipped_values(config)
        for key in filter(self._is_of_whole_config, keys):
            if values[key] == shipped[key]:
                self._origins[key] = Origin.SHIPPED

    def _is_of_whole_config(self, key: str) -> bool:
        is_whole = self.origin("GLOBAL.HACK") >= Origin.FILE
        return is_whole and Origin.FILE <= self.origin(key) < Origin.TYPED

    def put(self, values: Mapping[str, Any], origin: Origin) -> None:
        assign(self.cfg, values)
        self._origins.update(dict.fromkeys(values, origin))
        self.cfg.freeze()  # new sections too

    def declare(self, values: Mapping[str, Any], origin: Origin) -> None:
        """Add those of the keys that the config lacks."""
        known = self.values()
        self.put({key: value for key, value in values.items() if key not in known}, origin)

    def put_typed(self, settings: Mapping[str, Any]) -> None:
        known = self.values()
        self.put({key: parse(key, given, known) for key, given in settings.items()}, Origin.TYPED)

    def suggest(self, values: Mapping[str, Any], why: str, up_to: Origin) -> None:
        """Change those values whose origin is ``up_to`` at most. With a ``why``, say so."""
        news = {key: v for key, v in self._news(values).items() if self.origin(key) <= up_to}
        assign(self.cfg, news)
        news = {key: v for key, v in news.items() if not key.endswith("_NAMES")}  # too long
        if news and why:
            logger.info(f"{why}: {describe(news)}")

    def require(self, values: Mapping[str, Any], why: str) -> None:
        """Set values that nothing works without. One that was typed otherwise is refused."""
        news = self._news(values)
        if clashes := {key: v for key, v in news.items() if self.origin(key) == Origin.TYPED}:
            current = self.values()
            given = describe({key: current[key] for key in clashes})
            raise InputError(f"{why}: {describe(clashes)}. That contradicts {given}: leave it out.")
        self.suggest(news, why, up_to=Origin.RUN)

    def _news(self, values: Mapping[str, Any]) -> dict[str, Any]:
        current = self.values()
        return {key: value for key, value in flatten(values).items() if current[key] != value}


@cache
def _shipped_values(config: str) -> dict[str, Any]:
    return flatten(get_config(config))


def get_config(name: str) -> CfgNode:
    """A shipped config by its name, such as ``mask_rcnn_acfpn_R50`` or ``ablations/cem_only``."""
    cfg = Draft(find_config(os.fspath(name))).cfg
    cfg.defrost()
    return cfg
