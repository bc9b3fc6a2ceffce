"""The ``acfpn`` command. Each subcommand's module has ``add_arguments`` and ``run``."""

import argparse
import signal
from collections.abc import Sequence
from types import ModuleType

from ..errors import exiting_on_input_error
from . import check_data, demo, train

_COMMANDS = {"train": train, "demo": demo, "check-data": check_data}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="acfpn", description="AC-FPN for detectron2.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    args = parser.parse_args(argv)
    _run(_COMMANDS[args.command], args)


def train_main(argv: Sequence[str] | None = None) -> None:
    """``acfpn train`` as a program of its own."""
    parser = argparse.ArgumentParser(description=train.__doc__)
    train.add_arguments(parser)
    _run(train, parser.parse_args(argv))


def _run(command: ModuleType, args: argparse.Namespace) -> None:
    try:
        with exiting_on_input_error():
            command.run(args)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
