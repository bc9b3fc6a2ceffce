"""The arguments with which ``predict`` and ``export`` load a checkpoint."""

import argparse
from typing import Any


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="such as a run's model_final.pth")
    add("--threshold", type=float, default=0.5, metavar="T", help="the lowest score (default: 0.5)")
    add(
        "--set",
        nargs=2,
        action="extend",
        default=[],
        metavar=("KEY", "VALUE"),
        help="change a setting, such as INPUT.MIN_SIZE_TEST 640; may be repeated",
    )


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    from acfpn_d2.engine.config_files import read_config

    return {"threshold": args.threshold, "settings": read_config("", args.set, {})[1][-1]}
