"""Time and memory of reading a generated set of COCO's size, beside detectron2's own reader.

python -m benchmarks.dataset_check [--images 118000] [--yolo]
"""

import argparse
import json
import os
import resource
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from detectron2.data.datasets import load_coco_json
from PIL import Image
from tabulate import tabulate

from acfpn_d2.data import read_dataset

OBJECTS_PER_IMAGE = 7.3  # COCO's
POINTS_PER_POLYGON = 28


def write_set(folder, count):
    rng = np.random.default_rng(0)
    (folder / "images").mkdir()
    texture = Image.fromarray(rng.integers(0, 255, (240, 320, 3), dtype=np.uint8))
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 480} for n in range(count)]
    for n in range(count):  # hard links: the files cost no space, and are in the page cache
        path = folder / "images" / f"{n}.jpg"
        if n % 1000:
            os.link(path.with_stem(str(n - n % 1000)), path)
        else:
            texture.resize((640, 480)).save(path)
    annotations = []
    for n in range(round(count * OBJECTS_PER_IMAGE)):
        points = (rng.uniform(0, 300, 2) + rng.uniform(0, 150, (POINTS_PER_POLYGON, 2))).round(2)
        box = [*points.min(0).tolist(), *np.ptp(points, axis=0).round(2).tolist()]
        annotations.append(
            {
                "id": n + 1,
                "image_id": n % count,
                "category_id": n % 80 + 1,
                "bbox": box,
                "area": box[2] * box[3] / 2,
                "iscrowd": 0,
                "segmentation": [points.ravel().tolist()],
            }
        )
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(content))


def write_yolo(folder):
    """The same objects' boxes, in place of the COCO file."""
    lines = defaultdict(str)
    for one in json.loads((folder / "labels.json").read_text())["annotations"]:
        x, y, w, h = np.divide(one["bbox"], (640, 480, 640, 480))
        box = f"{x + w / 2:.6f} {y + h / 2:.6f} {w:.6f} {h:.6f}"
        lines[one["image_id"]] += f"{one['category_id'] - 1} {box}\n"
    (folder / "labels.json").unlink()
    (folder / "labels").mkdir()
    for image, text in lines.items():
        (folder / "labels" / f"{image}.txt").write_text(text)
    (folder / "classes.txt").write_text("".join(f"class {n}\n" for n in range(1, 81)))


def ours_from_yolo(folder):
    read_dataset(folder, decode=False)


def stock(folder):
    load_coco_json(str(folder / "labels.json"), str(folder / "images"))


def ours(folder):
    read_dataset(folder / "labels.json", masks=True, decode=False)


def ours_decoding(folder):
    read_dataset(folder / "labels.json", masks=True, decode=True)


def measured(reader, folder):
    def peak_gb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts in kB

    before, start = peak_gb(), time.perf_counter()
    reader(folder)
    return time.perf_counter() - start, peak_gb() - before


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--yolo", action="store_true", help="as YOLO's boxes, a file an image")
    args = parser.parse_args(argv)
    count, rows = args.images, []
    for size, readers in ((count // 10, (stock, ours, ours_decoding)), (count, (stock, ours))):
        with tempfile.TemporaryDirectory() as folder:
            in_a_new_process(write_set, Path(folder), size)
            if args.yolo:
                in_a_new_process(write_yolo, Path(folder))
            for reader in [ours_from_yolo] if args.yolo else readers:
                cost = in_a_new_process(measured, reader, Path(folder))
                rows.append([size, reader.__name__, *cost])
    print(tabulate(rows, ["images", "reader", "seconds", "peak GB"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
