"""How many of 20 planted label errors are among the first 30 suspects.

python -m benchmarks.label_errors CHECKPOINT DATA [--seeds 5]
"""

import argparse
import copy
from collections import Counter

import numpy as np

from acfpn_d2 import Predictor
from acfpn_d2.data import read_dataset
from acfpn_d2.evaluation.outcome import Outcome
from acfpn_d2.evaluation.scoring import score
from acfpn_d2.evaluation.suspects import find_suspects

PLANTED, LOOKED_AT = 20, 30
PROBLEMS = ("wrong class", "missing object", "loose box")


def outcome_of(truth, rows):
    scores = score(truth, rows, "bbox")
    results = {"bbox": {"AP": 100 * scores.stats[0], "AP50": 100 * scores.stats[1]}}
    return Outcome.of("", truth, rows, 0.05, {"bbox": scores}, results)


def plant(truth, rng):
    """The labels with errors in objects drawn at random, and each error's true object."""
    truth, planted = copy.deepcopy(truth), []
    labels, ids = truth["annotations"], [one["id"] for one in truth["categories"]]
    images = {one["id"]: one for one in truth["images"]}
    problems = PROBLEMS if len(ids) > 1 else PROBLEMS[1:]
    chosen = rng.choice([one for one in labels if not one["iscrowd"]], PLANTED, replace=False)
    for number, label in enumerate(chosen):
        problem = problems[number % len(problems)]
        planted.append((problem, dict(label)))
        if problem == "wrong class":
            label["category_id"] = int(rng.choice([i for i in ids if i != label["category_id"]]))
        elif problem == "missing object":
            labels.remove(label)
        else:  # each side moves out by 15% to 35% of the box, as far as the image goes
            image, (corner, size) = images[label["image_id"]], np.reshape(label["bbox"], (2, 2))
            start = np.maximum(corner - rng.uniform(0.15, 0.35, 2) * size, 0)
            end = corner + rng.uniform(1.15, 1.35, 2) * size
            label["bbox"] = [*start, *(np.minimum(end, [image["width"], image["height"]]) - start)]
    return truth, planted


def is_about(outcome, suspect, problem, original):
    """Whether a suspect names that problem, at that object."""
    if (suspect.problem, outcome.images[suspect.image]["id"]) != (problem, original["image_id"]):
        return False
    (a, b), (c, d) = np.reshape([outcome.found.box[suspect.detection], original["bbox"]], (2, 2, 2))
    shared = np.maximum(np.minimum(a + b, c + d) - np.maximum(a, c), 0).prod()
    return shared > 0.5 * (b.prod() + d.prod() - shared)


def caught(truth, rows, seed):
    """The problems of those that are among the first suspects."""
    truth, planted = plant(truth, np.random.default_rng(seed))
    outcome = outcome_of(truth, rows)
    first = find_suspects(outcome)[:LOOKED_AT]
    return [p for p, label in planted if any(is_about(outcome, one, p, label) for one in first)]


def detections(checkpoint, dataset):
    predictor = Predictor.from_checkpoint(checkpoint)
    ids = dict(zip(dataset.classes.names, dataset.category_ids, strict=True))
    return [
        row | {"image_id": photo.id, "category_id": ids[row["category_name"]]}
        for photo in dataset.photos
        for row in predictor.coco_results(photo.path)
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args(argv)
    dataset = read_dataset(args.data)
    truth, rows = dataset.as_coco(), detections(args.checkpoint, dataset)
    clean = outcome_of(truth, rows)
    print(
        f"{clean.counted.sum():,} objects, box AP {clean.results['bbox']['AP']:.1f}, and "
        f"{len(find_suspects(clean)):,} suspects before any error is planted"
    )
    for seed in range(args.seeds):
        found = caught(truth, rows, seed)
        print(f"seed {seed}: {len(found)} of {PLANTED}, {dict(Counter(found))}")


if __name__ == "__main__":
    main()
