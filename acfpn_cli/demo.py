"""Train a small AC-FPN Mask R-CNN on generated shapes, score it, and draw its detections."""

import argparse
from itertools import count
from pathlib import Path

from .options import typed_settings

_TRAIN_IMAGES, _VAL_IMAGES, _PICTURES = 600, 50, 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", default="output/demo", metavar="DIR", help="a number is added if it is in use")
    add("opts", nargs="*", metavar="KEY VALUE", help="settings, such as SOLVER.MAX_ITER 100")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2 import Predictor
    from acfpn_d2.config import find_config
    from acfpn_d2.data.shapes import write_shapes
    from acfpn_d2.inference.job import PredictionJob
    from acfpn_d2.inference.media import find_sources
    from acfpn_d2.paths import is_free, make_folder
    from acfpn_d2.training import Request
    from acfpn_d2.training.run import run as run_request
    from acfpn_d2.training.run_folder import FINAL, RunFolder

    wanted = Path(args.output).expanduser().absolute()
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in count(2))
    folder = wanted if is_free(wanted) else next(filter(is_free, numbered))
    make_folder(folder, "--output")
    print(f"Generating {_TRAIN_IMAGES} training and {_VAL_IMAGES} held-out images in {folder}")
    data = {
        "DATASETS.TRAIN": (str(write_shapes(folder / "data", "train", _TRAIN_IMAGES, seed=0)),),
        "DATASETS.TEST": (str(write_shapes(folder / "data", "val", _VAL_IMAGES, seed=1)),),
        "OUTPUT_DIR": str(folder),
    }
    # No shape is another's mirror image.
    typed = {"INPUT.RANDOM_FLIP": "horizontal", **typed_settings(args.opts, data)}
    results = run_request(Request(find_config("demo"), typed))

    checkpoint, pictures = RunFolder(folder).checkpoint(FINAL), folder / "pictures"
    pictures.mkdir()
    job = PredictionJob([("", Predictor.from_checkpoint(checkpoint, threshold="best"))], pictures)
    job.run(find_sources([str(folder / "data" / "val")], [])[:_PICTURES])
    box, mask = results["bbox"], results["segm"]
    print(
        f"Held-out box AP {box['AP']:.1f} (AP50 {box['AP50']:.1f}), "
        f"mask AP {mask['AP']:.1f} (AP50 {mask['AP50']:.1f})\n"
        f"Pictures: {pictures}\nThe model, for `acfpn predict` and `acfpn export`: {checkpoint}"
    )
