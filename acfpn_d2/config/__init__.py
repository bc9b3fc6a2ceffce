"""The keys and their roles, and reading them from files and from the command line."""

from .draft import Config, Draft, Origin, get_config
from .files import CONFIG_DIR, find_config
from .keys import add_acfpn_config, default_config
from .values import assign, flatten
