"""Train stock detectron2's R50-FPN for a number of minutes, and score it.

python -m benchmarks.stock TRAIN VAL --size 320 --minutes 16 --output DIR

The layers, the loader, the optimizer and the shape of the schedule are detectron2's. Only the
training steps count towards the minutes. It is scored as `acfpn train` scores its fine-tuning
models, in 16 bits where the CPU has them.
"""

import argparse
import json
from pathlib import Path
from time import monotonic

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer, SimpleTrainer
from detectron2.solver import WarmupParamScheduler
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from fvcore.common.param_scheduler import MultiStepParamScheduler

from acfpn_d2 import Trainer, register_coco
from acfpn_d2.checkpoint import read_weights
from acfpn_d2.config import assign, get_config

WEIGHTS = "hf://timm/resnet50.tv_in1k"
BATCH = 2
# The 1x recipe's two drops. Its warm-up is a tenth, as a hundredth of a short run is a few steps.
SCHEDULE = WarmupParamScheduler(MultiStepParamScheduler([1, 0.1, 0.01], 90, [60, 80]), 0.001, 0.1)


def stock_config(args, weights):
    register_coco("train", args.train)
    register_coco("val", args.val)
    objects = [one for record in DatasetCatalog.get("train") for one in record["annotations"]]
    detector = "mask" if all(one.get("segmentation") for one in objects) else "faster"
    cfg = get_config(f"baselines/{detector}_rcnn_fpn_R50")
    classes = MetadataCatalog.get("train").thing_classes
    settings = {
        "MODEL.DEVICE": "cpu",
        "MODEL.CLASS_NAMES": classes,
        "MODEL.ROI_HEADS.NUM_CLASSES": len(classes),
        "DATASETS.TRAIN": ["train"],
        "DATASETS.TEST": ["val"],
        "INPUT.MIN_SIZE_TRAIN": [args.size],
        "INPUT.MIN_SIZE_TEST": args.size,
        "DATALOADER.NUM_WORKERS": 1,
        "SOLVER.IMS_PER_BATCH": BATCH,
        "SOLVER.BASE_LR": cfg.SOLVER.BASE_LR * BATCH / cfg.SOLVER.IMS_PER_BATCH,
        "OUTPUT_DIR": str(args.output),
    }
    assign(cfg, {**weights.settings, **settings})
    return cfg


def train(cfg, model, seconds):
    """Returns the number of steps."""
    optimizer = DefaultTrainer.build_optimizer(cfg, model)
    loop = SimpleTrainer(model, DefaultTrainer.build_train_loader(cfg), optimizer)
    start = monotonic()
    with EventStorage() as loop.storage:
        while (share := (monotonic() - start) / seconds) < 1:
            for group in optimizer.param_groups:
                group["lr"] = cfg.SOLVER.BASE_LR * SCHEDULE(share)
            loop.run_step()
            loop.iter += 1
    return loop.iter


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--size", type=int, required=True, help="of an image's shorter side")
    parser.add_argument("--minutes", type=float, default=16)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args(argv)

    seed_all_rng(0)
    weights = read_weights(WEIGHTS)
    cfg = stock_config(args, weights)
    model = DefaultTrainer.build_model(cfg)
    unused = model.load_state_dict(weights.state, strict=False).unexpected_keys
    assert not unused, unused
    steps = train(cfg, model, 60 * args.minutes)
    assign(cfg, {"MODEL.META_ARCHITECTURE": "ACFPNRCNN", "MODEL.PRECISION": "reduced"})
    scored = Trainer.build_model(cfg)
    scored.load_state_dict(model.state_dict())
    scores = Trainer.test(cfg, scored)
    found = {task: scores[task]["AP"] for task in ("bbox", "segm") if task in scores}
    print(json.dumps({"size": args.size, "minutes": args.minutes, "steps": steps, **found}))


if __name__ == "__main__":
    main()
