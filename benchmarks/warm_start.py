"""The AP of a trained FPN, and of the AC-FPN checkpoints that start from it, before any step.

python -m benchmarks.warm_start RUN_FOLDER

The run is a baseline R-CNN's, with --val-data. Its weights pass through the model zoo's format.
"""

import argparse
import pickle
import tempfile
from pathlib import Path

from acfpn_d2 import Trainer
from acfpn_d2.checkpoint import read_weights
from acfpn_d2.config import assign, default_config
from acfpn_d2.training import Request
from acfpn_d2.training.run import run


def untrained_acfpn(fpn_run, zoo_file, dilation, folder):
    cfg = default_config()
    cfg.merge_from_file(str(fpn_run / "config.yaml"))  # a .pkl records no STRIDE_IN_1X1
    neck = {"META_ARCHITECTURE": "ACFPNRCNN", "BACKBONE.NAME": "build_resnet_acfpn_backbone"}
    neck |= {"RESNETS.RES5_DILATION": dilation, "WEIGHTS": str(zoo_file)}
    assign(cfg, {"OUTPUT_DIR": str(folder), **{f"MODEL.{key}": v for key, v in neck.items()}})
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    return trainer.checkpointer.save("model_start")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    fpn_run = parser.parse_args(argv).run
    checkpoints = {"FPN": fpn_run / "model_final.pth"}
    weights, scores = read_weights(str(checkpoints["FPN"])), {}
    data = {key: weights.settings[key] for key in ("DATASETS.TEST", "DATASETS.TEST_IMAGES")}
    with tempfile.TemporaryDirectory() as scratch:
        arrays = {name: tensor.numpy() for name, tensor in weights.state.items()}
        zoo_file = Path(scratch, "fpn.pkl")
        zoo_file.write_bytes(pickle.dumps({"model": arrays, "__author__": "benchmarks.warm_start"}))
        for dilation in (1, 2):
            start = untrained_acfpn(fpn_run, zoo_file, dilation, Path(scratch, str(dilation)))
            checkpoints[f"AC-FPN, RES5_DILATION {dilation}"] = start
        for name, checkpoint in checkpoints.items():
            typed = {**data, "MODEL.WEIGHTS": str(checkpoint), "OUTPUT_DIR": scratch}
            scores[name] = run(Request(typed=typed, eval_only=True))
    for name, tasks in scores.items():
        print(f"{name}: " + ", ".join(f"{task} AP {own['AP']:.2f}" for task, own in tasks.items()))


if __name__ == "__main__":
    main()
