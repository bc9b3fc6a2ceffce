"""Train or evaluate a detector."""

import argparse
import math
from typing import Any

from .options import add_import_argument, add_tile_argument, tile_setting, typed_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config-file",
        default="",
        metavar="YAML",
        help="a file, or a name like mask_rcnn_acfpn_R50 (default: chosen for the data and device)",
    )
    add(
        "--train-data",
        action="append",
        metavar="DATA",
        help="labels in any format, as a file or a folder; may be repeated",
    )
    add("--val-data", action="append", metavar="DATA", help="some to score on; may be repeated")
    add(
        "--val-split",
        type=float,
        metavar="F",
        help="hold out this share to score on (default with no config and no validation data: 0.2)",
    )
    add("--train-images", metavar="DIR", help="the images of --train-data, if not in a usual place")
    add("--val-images", metavar="DIR", help="the images of --val-data, if not in a usual place")
    add("--minutes", type=_positive, metavar="N", help="fit the whole run into N minutes")
    add("--epochs", type=_positive, metavar="N", help="set the whole schedule to N passes")
    add_tile_argument(parser, "with no config, tiles if the objects need them")
    add("--resume", action="store_true", help="go on from the latest checkpoint in OUTPUT_DIR")
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS, and don't train")
    add("--num-gpus", type=int, default=1, metavar="N", help="on each machine (default: 1)")
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0")
    add("--dist-url", default="auto", metavar="URL", help="tcp://FIRST_MACHINE:PORT")
    add_import_argument(parser)
    add("opts", nargs="*", metavar="KEY VALUE", help="settings, such as OUTPUT_DIR runs/first")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2.paths import absolute
    from acfpn_d2.training import Request
    from acfpn_d2.training.launch import Cluster
    from acfpn_d2.training.run import run as run_request

    data: dict[str, Any] = {"SOLVER.MINUTES": args.minutes} if args.minutes else {}
    data |= tile_setting(args)
    if args.val_split is not None:
        data["DATASETS.VAL_SPLIT"] = args.val_split
    for split, files, images in (
        ("TRAIN", args.train_data, args.train_images),
        ("TEST", args.val_data, args.val_images),
    ):
        if files:
            data[f"DATASETS.{split}"] = list(dict.fromkeys(str(absolute(file)) for file in files))
        if files or images:
            data[f"DATASETS.{split}_IMAGES"] = str(absolute(images)) if images else ""
    request = Request(
        args.config_file,
        typed_settings(args.opts, data),
        args.imports,
        args.eval_only,
        args.resume,
        args.epochs,
        Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url),
        args.started,
    )
    run_request(request)


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)
