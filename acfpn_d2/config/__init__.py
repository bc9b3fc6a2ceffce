"""The keys and their roles, and reading them from files and from the command line."""

from .draft import Draft, Origin, get_config
from .keys import add_acfpn_config, default_config
from .shipped import CONFIG_DIR, find_config
from .values import assign, flatten

__all__ = [
    "CONFIG_DIR",
    "Draft",
    "Origin",
    "add_acfpn_config",
    "assign",
    "default_config",
    "find_config",
    "flatten",
    "get_config",
]
