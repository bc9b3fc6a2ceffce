"""The ``acfpn`` command. Each subcommand's module has ``add_arguments`` and ``run``.

It stands beside ``acfpn_d2``, which loads torch as it is imported. Only ``run`` imports that, so
that ``--help`` and a mistyped flag are answered at once.
"""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from . import check_data, convert, demo, evaluate, export, predict, train
from .options import Parser

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "demo": demo,
    "check-data": check_data,
    "convert": convert,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="acfpn", description="AC-FPN for detectron2.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    args = parser.parse_args(argv)
    _run(_COMMANDS[args.command], args)


def train_main(argv: Sequence[str] | None = None) -> None:
    """``acfpn train`` as a program of its own."""
    parser = Parser(description=train.__doc__)
    train.add_arguments(parser)
    _run(train, parser.parse_args(argv))


def _run(command: ModuleType, args: argparse.Namespace) -> None:
    args.started = time.monotonic()  # a budget counts the imports too
    # Huge pages spare each large map thousands of page faults. torch reads this once, as it starts.
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Some builds of OpenCV let OpenMP drop threads under load, and oneDNN waits for them for ever.
    os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")
    # Calls in detectron2 and fvcore, which users can't mend.
    warnings.filterwarnings("ignore", "torch.meshgrid|`torch.jit.script`")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class may have a name that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if "acfpn_d2" not in sys.modules:
            _import_without_collecting()
        from acfpn_d2.errors import exiting_on_input_error

        with exiting_on_input_error():
            command.run(args)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def _import_without_collecting() -> None:
    """torch's modules hold many objects, which the collector would search again and again."""
    gc.disable()
    try:
        import_module("acfpn_d2")
    finally:
        gc.freeze()  # at the exit too
        gc.enable()
    if "triton" in sys.modules:  # its bindings would list what is still frozen then as leaks
        atexit.register(gc.unfreeze)
