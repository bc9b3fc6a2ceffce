"""Score a model on labelled data, and write a report of what it gets wrong."""

import argparse
import os

from .options import add_model_arguments, tile_setting, typed_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, threshold="the one to count errors at (default: the best here)")
    add = parser.add_argument
    add("data", metavar="DATA", help="labels in any format; of data with splits, the validation's")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add("--images", metavar="DIR", help="the images' folder, if not in a usual place")
    add("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
    add("--compare", metavar="CHECKPOINT", help="score this model too, and set it alongside")


def run(args: argparse.Namespace) -> None:
    from detectron2.data import DatasetCatalog

    from acfpn_d2.logs import console_log
    from acfpn_d2.paths import absolute
    from acfpn_d2.training import Request
    from acfpn_d2.training.assessment import assess

    may_be_registered = args.data in DatasetCatalog or args.imports
    is_name = may_be_registered and not os.path.exists(args.data)
    flags = {
        "MODEL.WEIGHTS": args.checkpoint,
        "DATASETS.TEST": [args.data if is_name else str(absolute(args.data))],
        "DATASETS.TEST_IMAGES": str(absolute(args.images)) if args.images else "",
        **({"MODEL.DEVICE": args.device} if args.device else {}),
        **tile_setting(args),
    }
    request = Request(
        args.config_file, typed_settings(args.set, flags), args.imports, eval_only=True
    )
    with console_log():
        report = assess(request, absolute(args.output), args.compare, args.threshold)
    print(f"The report is {report}")
