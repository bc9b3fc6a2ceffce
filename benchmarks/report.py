"""The report's time beside the scoring's, its size, and two checks of its figures.

python -m benchmarks.report time PHOTO_FOLDER [--images 5000] [--output DIR]
python -m benchmarks.report coverage
python -m benchmarks.report tide CHECKPOINT DATA    # needs tidecv
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from acfpn_d2.data import read_dataset
from acfpn_d2.data.locate import is_image
from acfpn_d2.evaluation.analysis import Analysis
from acfpn_d2.evaluation.error_costs import error_costs
from acfpn_d2.evaluation.outcome import Outcome
from acfpn_d2.evaluation.report import write_report
from acfpn_d2.evaluation.resampling import estimate
from acfpn_d2.evaluation.scoring import score

from .label_errors import detections, outcome_of
from .scoring import generate

TIDES_NAMES = {"class": "Cls", "place": "Loc", "both": "Both", "duplicate": "Dupe"}
TIDES_NAMES |= {"background": "Bkg", "missed": "Miss"}


def time_report(args):
    """On generated boxes and masks of 80 classes, with 100 detections an image."""
    truth, rows = generate(args.images)
    for category, coco in zip(truth["categories"], COCO_CATEGORIES, strict=False):
        category["name"] = coco["name"]
    photos = sorted(str(path) for path in Path(args.photos).rglob("*") if is_image(path.name))
    records = [
        {"image_id": i, "file_name": photos[i % len(photos)]} for i in range(args.images + 1)
    ]
    DatasetCatalog.pop("generated", None)
    DatasetCatalog.register("generated", lambda: records)

    start = time.perf_counter()
    scored = {task: score(truth, rows, task) for task in ("bbox", "segm")}
    scoring = time.perf_counter() - start
    results = {task: as_results(scores) for task, scores in scored.items()}
    outcome = Outcome.of("generated", truth, rows, 0.0, scored, results)
    with tempfile.TemporaryDirectory() as scratch:
        report = write_report(Path(args.output or scratch), Analysis(outcome, "generated"))
        reporting, size = time.perf_counter() - start - scoring, report.stat().st_size
    print(f"Scoring {scoring:.1f} s, the report {reporting:.1f} s and {size / 1e6:.1f} MB")


def as_results(scores):
    pairs = zip(["AP", "AP50", "AP75", "APs", "APm", "APl"], scores.stats, strict=True)
    return {name: 100 * value if value >= 0 else np.nan for name, value in pairs}


def uneven_images(count, classes, rng):
    """Labels and detections, where each image has a difficulty of its own."""
    labels, rows = [], []
    for image in range(count):
        blur = rng.uniform(0.02, 0.15)
        for _ in range(rng.integers(1, 8)):
            box = np.r_[rng.uniform(0, 400, 2), rng.uniform(20, 100, 2)]
            one = {"image_id": image, "category_id": int(rng.integers(classes)), "iscrowd": 0}
            labels.append(one | {"id": len(labels), "bbox": box.tolist(), "area": box[2] * box[3]})
            for spread in (blur, 0.3):
                error = rng.normal(0, spread, 4).clip(-0.9)
                found = {"bbox": (box + error * np.tile(box[2:], 2)).tolist()}
                rows.append(one | found | {"score": rng.random() / (1 + 5 * abs(error).mean())})
    images = [{"id": image, "width": 500, "height": 500} for image in range(count)]
    categories = [{"id": kind, "name": str(kind)} for kind in range(classes)]
    return {"images": images, "categories": categories, "annotations": labels}, rows


def coverage(args):
    """How often a small set's interval holds the AP of a large one, and the small sets' mean."""
    rng = np.random.default_rng(0)
    for images, classes in ((30, 1), (100, 3), (100, 20)):
        large = outcome_of(*uneven_images(10_000, classes, rng)).results["bbox"]["AP"]
        sets = (outcome_of(*uneven_images(images, classes, rng)) for _ in range(args.trials))
        estimates = [estimate(outcome, "bbox") for outcome in sets]
        mean = np.mean([one.value for one in estimates])
        low, high = np.transpose([one.interval for one in estimates])
        shares = [np.mean((low <= ap) & (ap <= high)) for ap in (mean, large)]
        print(
            f"{images} images, {classes} classes: the mean AP of such sets, {mean:.1f}, is in "
            f"{shares[0]:.0%} of the intervals, and that of 10,000, {large:.1f}, in {shares[1]:.0%}"
        )


def tides_costs(truth, rows):
    from tidecv import TIDE, Data

    labels, found = Data("labels", max_dets=len(rows)), Data("found")
    for image in truth["images"]:
        labels.add_image(image["id"], "")
    for one in truth["annotations"]:
        add = labels.add_ignore_region if one["iscrowd"] else labels.add_ground_truth
        add(one["image_id"], one["category_id"], one["bbox"])
    for row in rows:
        found.add_detection(row["image_id"], row["category_id"], row["score"], row["bbox"])
    run = TIDE().evaluate(labels, found)
    return run.ap, {error.short_name: cost for error, cost in run.fix_main_errors().items()}


def against_tide(args):
    dataset = read_dataset(args.data)
    real = dataset.as_coco(), detections(args.checkpoint, dataset)
    for name, (truth, rows) in {args.data: real, "generated": generate(500)}.items():
        # TIDE counts a class without labels as an AP of 0, where COCO leaves it out.
        labelled = {one["category_id"] for one in truth["annotations"] if not one["iscrowd"]}
        rows = [row for row in rows if row["category_id"] in labelled]
        # It also ranks false before true among equal scores, but only once errors are mended.
        rows = [row | {"score": row["score"] + 1e-12 * i} for i, row in enumerate(rows)]
        outcome, (ap50, theirs) = outcome_of(truth, rows), tides_costs(truth, rows)
        print(f"{name}: AP50 {outcome.results['bbox']['AP50']:.3f}, TIDE's {ap50:.3f}")
        for kind, cost in error_costs(outcome).items():
            print(f"  {kind:<12}{cost.ap50:8.3f}{theirs[TIDES_NAMES[kind]]:8.3f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)
    timing, covering, tide = map(jobs.add_parser, ("time", "coverage", "tide"))
    timing.set_defaults(job=time_report)
    timing.add_argument("photos")
    timing.add_argument("--images", type=int, default=5000)
    timing.add_argument("--output")
    covering.set_defaults(job=coverage)
    covering.add_argument("--trials", type=int, default=200)
    tide.set_defaults(job=against_tide)
    tide.add_argument("checkpoint")
    tide.add_argument("data")
    args = parser.parse_args(argv)
    args.job(args)


if __name__ == "__main__":
    main()
