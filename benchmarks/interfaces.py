"""Each command and Python entry point, against the work that it needs.

python -m benchmarks.interfaces CHECKPOINT COCO_JSON

The work is timed alone, in the same run. A command's includes importing detectron2.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from tabulate import tabulate

from acfpn_d2 import Predictor, register_dataset
from acfpn_d2.data import read_dataset

from .measure import seconds

COMMAND = "-c", "import acfpn_cli; acfpn_cli.main()"
STEPS = 20
CALLS = 20  # images for the Python calls
SCORED = 0.05  # AP needs the detections down to this score, and each one's mask


def timed(call, *args):
    return seconds(partial(call, *args), "cpu")


def python(*words):
    command = [sys.executable, *map(str, words)]
    return timed(partial(subprocess.run, check=True, capture_output=True), command)


def model_seconds(predictor, photos):
    """For each photo, from the resized image to the detections."""
    predictor(photos[0])
    return [timed(predictor.detect, predictor.prepare(predictor.read(one))) for one in photos]


def commands(checkpoint, data, photos, work, scratch):
    """Each one's title, its seconds, and its work beyond the start."""
    folder, out = scratch / "photos", (scratch / str(number) for number in range(100))
    folder.mkdir()
    for number, photo in enumerate(photos):
        (folder / f"{number}{Path(photo).suffix}").symlink_to(photo)
    acfpn = partial(python, *COMMAND)
    labels, load = work["labels"], work["load"]
    model, scored = sum(work["model"]), sum(work["scored"])

    yield "check-data", acfpn("check-data", data), labels + work["decode"]
    yield "convert", acfpn("convert", data, "--output", scratch / "x.json"), labels
    yield "predict", acfpn("predict", checkpoint, folder, "--output", next(out)), load + model
    yield "eval", acfpn("eval", checkpoint, data, "--output", next(out)), labels + load + scored

    pairs = ["MODEL.WEIGHTS", checkpoint, "SOLVER.MAX_ITER", STEPS, "OUTPUT_DIR", run := next(out)]
    taken = acfpn("train", "--train-data", data, "--val-split", 0, *pairs)
    logged = json.loads((run / "metrics.json").read_text().splitlines()[-1])
    yield f"train, {STEPS} steps", taken, load + STEPS * (logged["time"] - logged["data_time"])

    export = partial(acfpn, "export", checkpoint, "--output")
    checks = load + 4 * statistics.median(work["model"])  # two crops, in torch and in the runtime
    yield "export .pth", export(scratch / "m.pth"), 2 * load
    yield "export .onnx", export(scratch / "m.onnx"), checks
    taken = export(file := scratch / "m.xml", "--int8", data, "--max-ap-loss", 100)
    rounded, rounded_scored = (
        sum(model_seconds(Predictor.from_checkpoint(file, threshold=threshold), photos))
        for threshold in ("best", SCORED)
    )
    yield "export .xml --int8", taken, checks + sum(work["scored"][:32]) + scored + rounded_scored
    yield "predict with that file", acfpn("predict", file, folder, "--output", next(out)), rounded


def calls(checkpoint, data, photos, work):
    yield (
        "register_dataset",
        timed(register_dataset, "timed", data),
        work["labels"] + work["decode"],
    )
    yield "from_checkpoint", timed(Predictor.from_checkpoint, checkpoint), work["load"]
    predictor = Predictor.from_checkpoint(checkpoint, threshold="best", device="cpu")
    own = sum(model_seconds(predictor, photos[:CALLS]))
    for title, call in (("Predictor", predictor), ("coco_results", predictor.coco_results)):
        yield f"{title}, {CALLS} images", sum(timed(call, one) for one in photos[:CALLS]), own
    if not predictor.cfg.INPUT.TILE:
        yield "attention", sum(timed(predictor.attention, one) for one in photos[:CALLS]), own


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    args = parser.parse_args(argv)
    photos = [photo.path for photo in read_dataset(args.data, decode=False).photos]
    start = min(python("-c", "import detectron2.engine") for _ in range(2))
    opened = partial(Predictor.from_checkpoint, args.checkpoint, device="cpu")
    work = {
        "labels": timed(json.loads, Path(args.data).read_bytes()),
        "decode": sum(timed(Image.open(one).load) for one in photos),
        "load": timed(torch.load, args.checkpoint),
        "model": model_seconds(opened(threshold="best"), photos),
        "scored": model_seconds(opened(threshold=SCORED), photos),
    }
    rows = [("--help", python(*COMMAND, "--help"), python("-c", ""))]
    rows.append(("import acfpn_d2", python("-c", "import acfpn_d2"), start))
    with tempfile.TemporaryDirectory() as scratch:
        timings = commands(args.checkpoint, args.data, photos, work, Path(scratch))
        rows += [(title, taken, start + needed) for title, taken, needed in timings]
    rows += calls(args.checkpoint, args.data, photos, work)
    table = [[*row, row[1] - row[2]] for row in rows]
    print(tabulate(table, [f"{len(photos)} images", "seconds", "work", "gap"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
