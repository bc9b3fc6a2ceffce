"""Crowded and large images: each job's time and peak memory, in a process of its own under a cap.

python -m benchmarks.large_inputs CHECKPOINT [--cap GB]

The checkpoint is the demo's. The images are generated.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pycocotools.mask as mask_util
from detectron2.data import DatasetMapper
from PIL import Image, ImageDraw
from tabulate import tabulate

from acfpn_d2 import get_config
from acfpn_d2.data import Mapper, read_dataset

from .measure import median_seconds


def write_grid(folder, size, columns, rows, rle):
    """One photo of discs on a grid, and its labels."""
    folder.mkdir(exist_ok=True)
    (width, height), objects = size, []
    photo, step = Image.new("RGB", size, (50, 50, 50)), min(width // columns, height // rows)
    for number in range(columns * rows):
        x, y, side = (number % columns + 0.2) * step, (number // columns + 0.2) * step, 0.6 * step
        ImageDraw.Draw(photo).ellipse((x, y, x + side, y + side), fill=(230, 120, 90))
        mask = [[x, y + side / 2, x + side / 2, y, x + side, y + side / 2, x + side / 2, y + side]]
        if rle:
            (mask,) = mask_util.frPyObjects(mask, height, width)
            mask["counts"] = mask["counts"].decode()
        box = [x, y, side, side]
        objects.append({"image_id": 1, "category_id": 1, "bbox": box, "segmentation": mask})
    photo.save(folder / "photo.jpg")
    labels = {"images": [{"id": 1, "file_name": "photo.jpg"}], "annotations": objects}
    file = folder / ("rle.json" if rle else "polygons.json")
    file.write_text(json.dumps({**labels, "categories": [{"id": 1, "name": "disc"}]}))
    return file


def loading(scratch):
    cfg, calls = get_config("mask_rcnn_acfpn_R50"), {}
    for title, rle, mapper in (
        ("polygons", False, Mapper(cfg, is_train=True)),
        ("RLE", True, Mapper(cfg, is_train=True)),
        ("RLE, detectron2", True, DatasetMapper(cfg, True, instance_mask_format="bitmask")),
    ):
        (record,) = read_dataset(write_grid(scratch / "load", (6000, 4000), 6, 5, rle)).records()
        calls[f"load 24 megapixels, 30 masks: {title}"] = partial(mapper, record)
    times = median_seconds(list(calls.values()), "cpu", 3)
    return [[title, seconds, None, "done"] for title, seconds in zip(calls, times, strict=True)]


def capped(title, args, cap):
    start = time.perf_counter()
    job = subprocess.Popen(
        [sys.executable, "-m", "acfpn_d2", *map(str, args)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(job.pid, 0)
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss / 1e6
    return [title, seconds, peak, "failed" if status else "done"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--cap", type=float, default=4, metavar="GB")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        scratch, weights = Path(name), ["MODEL.WEIGHTS", args.checkpoint]
        crowded = write_grid(scratch / "crowded", (800, 800), 55, 55, rle=True)
        train = ["train", "--train-data", crowded, *weights, "INPUT.MIN_SIZE_TRAIN", [800]]
        train += ["SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 1, "OUTPUT_DIR"]
        large = write_grid(scratch / "large", (10_000, 10_000), 10, 10, rle=False)
        size = ["INPUT.MIN_SIZE_TEST", 640]
        predict = ["predict", args.checkpoint, large.parent, "--no-pictures", "--set", *size]
        evaluate = ["train", "--eval-only", "--val-data", large, *weights, *size]
        whole = ["MODEL.SPEED_UPS", "auto,-blocked_match"]
        jobs = {
            "train on 3,025 objects": [*train, scratch / "a"],
            "the same, with detectron2's matching": [*train, scratch / "b", *whole],
            "predict 100 megapixels": [*predict, "--threshold", 0.05, "--output", scratch / "c"],
            "evaluate them": [*evaluate, "OUTPUT_DIR", scratch / "d"],
        }
        rows = [capped(title, job, args.cap) for title, job in jobs.items()] + loading(scratch)
    print(tabulate(rows, ["", "seconds", "peak GB", f"under {args.cap:g} GB"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
