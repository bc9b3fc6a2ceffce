"""The fine-tuning models' speed in prediction, over that of stock detectron2's R50-FPN.

python -m benchmarks.small_model PHOTO [--sizes 256 480 800]

All run in float32, from an array to pasted masks, on ImageNet weights and with 20 detections.
"""

import argparse
from functools import partial

import numpy as np
from detectron2.engine import DefaultPredictor
from tabulate import tabulate

from acfpn_d2.checkpoint import load_for_training
from acfpn_d2.checkpoint.timm_weights import starting_weights
from acfpn_d2.config import Draft, roles
from acfpn_d2.data.images import read_image

from .measure import median_seconds
from .stock import WEIGHTS

DETECTIONS = 20


def predictor(config, size, settings):
    draft = Draft(config)
    draft.put_typed(settings)
    weights = starting_weights(draft)
    draft.put_typed(
        {
            **roles.having(weights.settings, roles.CONVENTION),
            "MODEL.WEIGHTS": "",
            "MODEL.DEVICE": "cpu",
            "MODEL.PRECISION": "float32",
            "MODEL.ROI_HEADS.NUM_CLASSES": 1,
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0,
            "TEST.DETECTIONS_PER_IMAGE": DETECTIONS,
            "INPUT.MIN_SIZE_TEST": size,
            "DATASETS.TEST": [],
        }
    )
    built = DefaultPredictor(draft.cfg)
    load_for_training(built.model, weights)
    return built


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photo")
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 480, 800])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    image, rows = np.array(read_image(args.photo)), []
    for detector in ("faster_rcnn", "mask_rcnn"):
        configs = {f"baselines/{detector}_fpn_R50": {"MODEL.WEIGHTS": WEIGHTS}}
        configs |= {f"finetune/{detector}_{kind}": {} for kind in ("small", "timm")}
        for size in args.sizes:
            calls = [partial(predictor(name, size, own), image) for name, own in configs.items()]
            assert all(len(call()["instances"]) == DETECTIONS for call in calls)
            stock, *ours = median_seconds(calls, "cpu", args.rounds)
            rows.append([detector, size, stock, *(stock / own for own in ours)])
    print(tabulate(rows, ["", "size", "stock, s", "small", "timm"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
