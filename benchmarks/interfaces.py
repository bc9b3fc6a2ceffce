"""`acfpn predict` and onnxruntime against the model's own time, on the same photos.

python -m benchmarks.interfaces CHECKPOINT FOLDER [--photos 200] [--set KEY VALUE]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import onnxruntime
import torch

from acfpn_cli.options import add_model_arguments, model_options
from acfpn_d2 import Predictor
from acfpn_d2.data.images import as_photo, read_image
from acfpn_d2.export import export_onnx
from acfpn_d2.inference.media import find_sources
from acfpn_d2.modeling.growing_limits import growing_limits

from .measure import seconds

ONNX_PHOTOS = 20


def command_seconds(args, photos, folder):
    (folder / "in").mkdir(parents=True)
    for number, photo in enumerate(photos):
        shutil.copy(photo, folder / "in" / f"{number:04}{Path(photo).suffix}")
    settings = [
        word for i in range(0, len(args.set), 2) for word in ("--set", *args.set[i : i + 2])
    ]
    command = [
        sys.executable,
        "-m",
        "acfpn_d2",
        "predict",
        args.checkpoint,
        folder / "in",
        *settings,
    ]
    command += [] if args.threshold is None else ["--threshold", str(args.threshold)]
    command += ["--device", "cpu", "--output", folder / "out"]
    return seconds(partial(subprocess.run, command, check=True, capture_output=True), "cpu")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_model_arguments(parser)
    parser.add_argument("folder", help="its photos are repeated as often as needed")
    parser.add_argument("--photos", type=int, default=200)
    args = parser.parse_args(argv)
    photos = [one.path for one in islice(cycle(find_sources([args.folder], [])), args.photos)]
    predictor = Predictor.from_checkpoint(args.checkpoint, device="cpu", **model_options(args))

    predictor(photos[0])
    with torch.no_grad(), growing_limits(predictor.model, predictor.cfg.TEST.FIXED_LIMITS):
        inputs = (predictor.prepare(as_photo(photo)) for photo in photos)
        own = [seconds(partial(predictor.model, [one]), "cpu") for one in inputs]
    with tempfile.TemporaryDirectory() as scratch:
        one = command_seconds(args, photos[:1], Path(scratch, "one"))
        rest = command_seconds(args, photos, Path(scratch, "all")) - one
        print(
            f"After {one:.1f} s for its start and one photo, acfpn predict takes {rest:.1f} s "
            f"for the other {len(photos) - 1}: {rest / sum(own[1:]):.2f} of the model's own time."
        )
        export_onnx(args.checkpoint, file := Path(scratch, "model.onnx"), **model_options(args))
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    # Not in turns: each runtime's idle threads would spin while the other works.
    arrays = [read_image(photo).copy() for photo in photos[:ONNX_PHOTOS]]
    runs = (predictor, lambda array: session.run(None, {"image": array}))
    times = [[seconds(partial(run, x), "cpu") for x in [arrays[0], *arrays]][1:] for run in runs]
    ours, theirs = (sum(own) / len(own) for own in times)
    print(
        f"From an array, Predictor takes {ours:.3f} s, and onnxruntime {theirs / ours:.2f} of it."
    )


if __name__ == "__main__":
    main()
