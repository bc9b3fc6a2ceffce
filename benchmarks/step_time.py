"""A training step's time on one of timm's networks: AC-FPN over a plain FPN, timed in turns.

python -m benchmarks.step_time DATA [KEY VALUE ...]
"""

import sys
import tempfile
import time

from detectron2.utils.events import EventStorage

from acfpn_cli.options import typed_settings
from acfpn_d2 import Trainer
from acfpn_d2.paths import absolute
from acfpn_d2.training import Request, resolve

WARM_UP, STEPS = 5, 25


def main(data, *pairs):
    with tempfile.TemporaryDirectory() as scratch, EventStorage():
        trainers = {}
        for neck in ("fpn", "acfpn"):
            own = {"MODEL.BACKBONE.NAME": f"build_timm_{neck}_backbone", "OUTPUT_DIR": scratch}
            typed = typed_settings(pairs, {**own, "DATASETS.TRAIN": [str(absolute(data))]})
            trainers[neck] = Trainer(resolve(Request("finetune/faster_rcnn_timm", typed)))
            trainers[neck].resume_or_load(resume=False)
        seconds = dict.fromkeys(trainers, 0.0)
        for step in range(WARM_UP + STEPS):
            for neck, trainer in trainers.items():
                start = time.perf_counter()
                trainer.run_step()
                seconds[neck] += (step >= WARM_UP) * (time.perf_counter() - start) / STEPS
    fpn, acfpn = seconds.values()
    print(f"FPN {fpn:.3f} s, AC-FPN {acfpn:.3f} s: {acfpn / fpn:.3f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
