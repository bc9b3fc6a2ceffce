"""Tiles on a mosaic of a labelled set's images: beside the images alone, SAHI, and a larger mosaic.

python -m benchmarks.tiles seams CHECKPOINT DATA --tile N
python -m benchmarks.tiles sahi CHECKPOINT DATA --tile N      # pip install sahi
python -m benchmarks.tiles scale CHECKPOINT DATA --tile N
python -m benchmarks.tiles sizes CHECKPOINT DATA --tile N     # no mosaic: AP50 by size

A mosaic's images must have one size. They are repeated as often as needed.
"""

import argparse
import json
import math
import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_util
from detectron2.engine import DefaultPredictor
from PIL import Image
from tabulate import tabulate

from acfpn_d2 import Predictor
from acfpn_d2.data import read_dataset
from acfpn_d2.data.images import as_photo
from acfpn_d2.data.masks import patch_as_rle
from acfpn_d2.evaluation.scoring import score

from .large_inputs import capped
from .measure import median_seconds


def mosaic(records, columns, rows, margin=0, every=1):
    """A picture and its objects. ``margin`` moves the images off the seams' grid."""
    height, width = records[0]["height"], records[0]["width"]
    size = rows * height + margin, columns * width + margin
    picture, objects = Image.new("RGB", size[::-1], (50, 50, 50)), []
    for place, record in zip(range(0, columns * rows, every), cycle(records)):
        top, left = margin + place // columns * height, margin + place % columns * width
        picture.paste(as_photo(record["file_name"]), (left, top))
        for one in record["annotations"]:
            mask = one["segmentation"]
            if isinstance(mask, list):
                mask = mask_util.merge(mask_util.frPyObjects(mask, height, width))
            pixels = mask_util.decode(mask).astype(bool)
            box = np.add(one["bbox"], (left, top, 0, 0)).tolist()
            moved = {"bbox": box, "segmentation": patch_as_rle(pixels, (top, left), size)}
            objects.append({"category_id": one["category_id"], "area": pixels.sum(), **moved})
    return picture, objects


def scored(scenes, found, classes, task):
    """For (picture, objects) pairs, and each one's result rows."""

    def numbered(lists):
        return [{"iscrowd": 0, **x, "image_id": n} for n, own in enumerate(lists) for x in own]

    truth = {
        "images": [
            {"id": n, "width": x.width, "height": x.height} for n, (x, _) in enumerate(scenes)
        ],
        "annotations": numbered(objects for _, objects in scenes),
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
    }
    return score(truth, numbered(found), task, max(100, *map(len, found)))


def scores(*results):
    """Box and mask AP and AP50."""
    return [100 * x for task in ("bbox", "segm") for x in scored(*results, task).stats[:2]]


def our_rows(predictor, picture):
    return list(predictor.detect(predictor.prepare(picture)).rows(0))


def sahi_runner(predictor, checkpoint, tile):
    """SAHI's detectron2 model at its defaults, on the same weights, input size and threshold."""
    from sahi.models.detectron2 import Detectron2DetectionModel
    from sahi.predict import get_sliced_prediction

    cfg = predictor.cfg.clone()
    cfg.defrost()
    cfg.MODEL.WEIGHTS = checkpoint
    names = {str(index): name for index, name in enumerate(predictor.class_names)}
    options = {"confidence_threshold": predictor.threshold, "category_mapping": names}
    model = Detectron2DetectionModel(load_at_init=False, **options)
    model.model = DefaultPredictor(cfg)  # its own loading needs detectron2's model zoo
    sides = {"slice_height": tile, "slice_width": tile}
    return partial(get_sliced_prediction, detection_model=model, verbose=0, **sides)


def sahi_rows(result, picture):
    rows = []
    for one in result.object_prediction_list:
        parts = mask_util.frPyObjects(one.mask.segmentation, picture.height, picture.width)
        row = {"bbox": one.bbox.to_xywh(), "segmentation": mask_util.merge(parts)}
        rows.append({**row, "score": one.score.value, "category_id": one.category.id})
    return rows


HEADERS = ["", "box AP", "AP50", "mask AP", "AP50"]


def seams(args, records, load):
    columns = math.ceil(math.sqrt(len(records)))
    rows = len(records) // columns
    whole = mosaic(records, columns, rows, margin=records[0]["width"] // 3)
    alone = [mosaic([one], 1, 1) for one in records[: columns * rows]]
    table = []
    for title, scenes, tile in (("the images alone", alone, 0), ("in tiles", [whole], args.tile)):
        predictor = load(tile=tile)
        found = [our_rows(predictor, picture) for picture, _ in scenes]
        table.append([title, *scores(scenes, found, predictor.class_names)])
    print(tabulate(table, HEADERS, floatfmt=".1f"))


def sahi(args, records, load):
    columns = max(round(args.side / records[0]["width"]), 1)
    picture, objects = scene = mosaic(records, columns, columns)
    ours = load(tile=args.tile)
    theirs, results = sahi_runner(ours, args.checkpoint, args.tile), {}
    calls = [
        lambda: results.update(ours=our_rows(ours, picture)),
        lambda: results.update(SAHI=theirs(picture)),
    ]
    times = median_seconds(calls, "cpu", args.rounds)
    results["SAHI"] = sahi_rows(results["SAHI"], picture)
    table = [
        [name, *scores([scene], [rows], ours.class_names), seconds]
        for (name, rows), seconds in zip(results.items(), times, strict=True)
    ]
    print(f"{picture.width}x{picture.height}, {len(objects):,} objects")
    print(tabulate(table, [*HEADERS, "seconds"], floatfmt=".1f"))
    print(f"Ours is {times[1] / times[0]:.2f} times as fast.")


def scale(args, records, _):
    """At least 100 objects a megapixel, through the command."""
    side, table = records[0]["width"], []
    each = np.mean([len(one["annotations"]) for one in records])
    for megapixels in (10, 100):
        columns = round(math.sqrt(megapixels * 1e6) / side)
        every = max(int(each * columns**2 / (100 * megapixels)), 1)
        picture, objects = mosaic(records, columns, columns, every=every)
        with tempfile.TemporaryDirectory() as scratch:
            picture.save(file := Path(scratch, "photo.jpg"), quality=95)
            del picture
            command = ["predict", args.checkpoint, file, "--tile", args.tile]
            row = capped(f"{megapixels} MP", [*command, "--output", Path(scratch, "out")], cap=8)
            found = json.loads(Path(scratch, "out/predictions.json").read_text())
        table.append([*row[:3], len(objects), len(found)])
    print(tabulate(table, ["", "seconds", "peak GB", "objects", "detections"], floatfmt=".2f"))


def sizes(args, records, load):
    """Boxes, by COCO's three sizes: of each class, and then of all classes together."""
    predictor, scenes = load(tile=args.tile), [mosaic([one], 1, 1) for one in records]
    found = [our_rows(predictor, picture) for picture, _ in scenes]
    result = scored(scenes, found, predictor.class_names, "bbox")
    precision = np.ma.masked_less(result.eval["precision"][0, ..., -1], 0).mean(axis=0)
    rows = zip([*predictor.class_names, "all"], [*precision, precision.mean(axis=0)], strict=True)
    table = [[name, *(100 * own).tolist()] for name, own in rows]
    print(tabulate(table, ["AP50", "any size", "small", "medium", "large"], floatfmt=".1f"))
    print(f"Box AP {100 * result.stats[0]:.1f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    jobs = {job.__name__: job for job in (seams, sahi, scale, sizes)}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--tile", type=int, required=True)
    parser.add_argument("--threshold", type=float, default=0.05)
    parser.add_argument("--side", type=int, default=2048, help="of the mosaic beside SAHI")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    load = partial(
        Predictor.from_checkpoint, args.checkpoint, threshold=args.threshold, device="cpu"
    )
    jobs[args.job](args, read_dataset(args.data).records(), load)


if __name__ == "__main__":
    main()
