"""Each kind of detector learns the demo's shapes through train_net.py: pytest -m slow -s"""

import json

import pytest

from acfpn_d2.config import assign, default_config, flatten
from acfpn_d2.config.files import read_layers
from acfpn_d2.data.shapes import write_shapes

from .support import ROOT, start, tiny_config

LONGER = {"SOLVER.MAX_ITER": 1500, "SOLVER.STEPS": [1300]}  # these tell the classes apart later
DETECTORS = {
    "cascade_mask_rcnn_acfpn_R50": {},
    "mask_panet_acfpn_R50": {"MODEL.ROI_MASK_HEAD.NORM": "BN", **LONGER},
    "retinanet_acfpn_R50": {"MODEL.RETINANET.NUM_CONVS": 2, **LONGER},
    "baselines/faster_rcnn_detnet59": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_it_learns_the_shapes(name, tmp_path):
    _, narrowing = read_layers(ROOT / "configs/demo.yaml", flatten(default_config()))[-1]
    cfg = tiny_config(file=ROOT / f"configs/{name}.yaml")
    assign(cfg, narrowing | DETECTORS[name])
    cfg.OUTPUT_DIR = str(tmp_path / "run")
    (tmp_path / "config.yaml").write_text(cfg.dump())
    train, val = write_shapes(tmp_path, "train", 600, seed=0), write_shapes(tmp_path, "val", 50, 1)
    run = start(
        ["--config-file", tmp_path / "config.yaml", "--train-data", train, "--val-data", val]
    )
    output = run.communicate()[0]
    assert run.returncode == 0, output
    scores = json.loads((tmp_path / "run/inference/scores.json").read_text())
    del scores["scored"]
    print(name, {task: f"AP {s['AP']:.1f}, AP50 {s['AP50']:.1f}" for task, s in scores.items()})
    assert min(task["AP50"] for task in scores.values()) > 85
