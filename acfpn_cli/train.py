"""Train or evaluate a detector."""

import argparse
import math
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config-file",
        default="",
        metavar="YAML",
        help="a file, or a name like mask_rcnn_acfpn_R50",
    )
    add("--train-data", metavar="JSON", help="a COCO file to train on")
    add("--val-data", metavar="JSON", help="a COCO file to score on")
    add("--train-images", metavar="DIR", help="the images of --train-data, if not in a usual place")
    add("--val-images", metavar="DIR", help="the images of --val-data, if not in a usual place")
    add("--epochs", type=_positive, metavar="N", help="set the whole schedule to N passes")
    add("--resume", action="store_true", help="go on from the latest checkpoint in OUTPUT_DIR")
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS, and don't train")
    add("--num-gpus", type=int, default=1, metavar="N", help="on each machine (default: 1)")
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0")
    add("--dist-url", default="auto", metavar="URL", help="tcp://FIRST_MACHINE:PORT")
    add("opts", nargs="*", metavar="KEY VALUE", help="settings, such as OUTPUT_DIR runs/first")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2.engine.job import Job, run_job
    from acfpn_d2.engine.launch import Cluster
    from acfpn_d2.paths import absolute

    data: dict[str, Any] = {}
    for split, json_file, images in (
        ("TRAIN", args.train_data, args.train_images),
        ("TEST", args.val_data, args.val_images),
    ):
        if json_file:
            data[f"DATASETS.{split}"] = (str(absolute(json_file)),)
        if json_file or images:
            data[f"DATASETS.{split}_IMAGES"] = str(absolute(images)) if images else ""
    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    run_job(
        Job(args.config_file, args.opts, data, args.eval_only, args.resume, args.epochs, cluster)
    )


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)
