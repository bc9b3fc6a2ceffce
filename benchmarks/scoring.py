"""Our COCO scoring against pycocotools, on generated objects: python -m benchmarks.scoring"""

import argparse
import contextlib
import copy
import io
import time

import numpy as np
import pycocotools.mask as mask_util
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from acfpn_d2.evaluation.scoring import score

CLASSES, OBJECTS, DETECTIONS = 80, 7, 100


def generate(images):
    rng = np.random.default_rng(0)

    def row(image, category, box):
        x, y, w, h = box
        rle = mask_util.frPyObjects([[x, y, x + w, y + h / 2, x + w, y + h, x, y + h]], 480, 640)[0]
        rle["counts"] = rle["counts"].decode()
        return {"image_id": image, "category_id": category, "bbox": box, "segmentation": rle}

    labels, rows = [], []
    for image in range(1, images + 1):
        boxes = np.c_[rng.uniform(0, 300, (OBJECTS, 2)), np.exp(rng.uniform(2, 5.2, (OBJECTS, 2)))]
        classes = rng.integers(1, CLASSES + 1, OBJECTS).tolist()
        for box, category in zip(boxes.tolist(), classes, strict=True):
            more = {"id": len(labels) + 1, "area": box[2] * box[3] * 0.75}
            labels.append(row(image, category, box) | more | {"iscrowd": int(rng.random() < 0.02)})
        for near in rng.integers(OBJECTS, size=DETECTIONS):
            box = boxes[near] + rng.normal(0, 0.1, 4) * np.tile(boxes[near, 2:], 2)
            category = classes[near] if rng.random() < 0.3 else int(rng.integers(1, CLASSES + 1))
            # Two decimals, so that many scores tie.
            rows.append(row(image, category, box.tolist()) | {"score": round(rng.random(), 2)})
    return {
        "info": {},
        "images": [{"id": i, "height": 480, "width": 640} for i in range(1, images + 1)],
        "categories": [{"id": i, "name": str(i)} for i in range(1, CLASSES + 1)],
        "annotations": labels,
    }, rows


def with_pycocotools(truth, rows, task):
    """As detectron2's COCOEvaluator calls it."""
    rows = [{k: v for k, v in row.items() if k != "bbox" or task != "segm"} for row in rows]
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO()
        labels.dataset = truth
        labels.createIndex()
        scorer = COCOeval(labels, labels.loadRes(rows), task)
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    data = generate(parser.parse_args(argv).images)
    for task in ("bbox", "segm"):
        stats, seconds = [], []
        for scorer in (with_pycocotools, score):
            own, start = copy.deepcopy(data), time.perf_counter()
            stats.append(np.array(scorer(*own, task).stats[:6]))
            seconds.append(time.perf_counter() - start)
        print(
            f"{task}: pycocotools {seconds[0]:.1f} s, ours {seconds[1]:.1f} s, "
            f"{seconds[0] / seconds[1]:.1f}x faster; AP {100 * stats[0][0]:.2f}, and the six "
            f"scores differ by at most {100 * np.abs(stats[0] - stats[1]).max():.0e}"
        )


if __name__ == "__main__":
    main()
