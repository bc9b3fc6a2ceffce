"""Arguments that several commands share."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

_LOWEST_SCORE = "the lowest score (default: the best in the model's validation, or 0.5)"


class Parser(argparse.ArgumentParser):
    """Refuses a flag that is given two values. argparse would drop the first."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        given = vars(args).setdefault("_given", {})
        if str(given.setdefault(self.dest, value)) != str(value):
            parser.error(f"{flag} is given twice, as {given[self.dest]} and {value}. Give one.")
        setattr(args, self.dest, value)


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers parts of the model, or data; may be repeated",
    )


def add_tile_argument(parser: argparse.ArgumentParser, default: str) -> None:
    meaning = f"work in tiles of N pixels, or with 0 on whole images (default: {default})"
    parser.add_argument("--tile", type=int, metavar="N", help=meaning)


def tile_setting(args: argparse.Namespace) -> dict[str, int]:
    return {} if args.tile is None else {"INPUT.TILE": args.tile}


def typed_settings(pairs: Sequence[str], flags: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """``KEY VALUE`` pairs, and the keys that flags stand for."""
    from acfpn_d2 import InputError
    from acfpn_d2.config.values import each_once

    if len(pairs) % 2:
        raise InputError(
            f"Settings come as KEY VALUE pairs, but one is cut short in {list(pairs)}."
        )
    return each_once([*zip(pairs[::2], pairs[1::2], strict=True), *(flags or {}).items()])


def add_model_arguments(parser: argparse.ArgumentParser, threshold: str = _LOWEST_SCORE) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="MODEL", help="such as a run's model_final.pth, or an exported file")
    add("--config-file", default="", metavar="YAML", help="for another trainer's checkpoint")
    add("--threshold", type=float, metavar="T", help=threshold)
    add_tile_argument(parser, "as the model was trained")
    add(
        "--set",
        nargs=2,
        action="extend",
        default=[],
        metavar=("KEY", "VALUE"),
        help="change a setting, such as INPUT.MIN_SIZE_TEST 640; may be repeated",
    )
    add_import_argument(parser)


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of ``Predictor.from_checkpoint``."""
    settings = typed_settings(args.set, tile_setting(args))
    threshold = "best" if args.threshold is None else args.threshold
    named = {"config": args.config_file, "imports": args.imports}
    return {"threshold": threshold, "settings": settings, **named}
