"""Each kind of detector learns the demo's shapes through train_net.py: pytest -m slow -s"""

import json

import pytest

from acfpn_d2.config import assign, flatten
from acfpn_d2.data.shapes import write_shapes
from acfpn_d2.engine.config_files import read_config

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
    demo, layers = read_config(str(ROOT / "configs/demo.yaml"), [], {})
    cfg = tiny_config(file=ROOT / f"configs/{name}.yaml")
    assign(cfg, {key: flatten(demo)[key] for key in layers[-2]} | DETECTORS[name])
    cfg.SOLVER.RECIPE_GPUS, cfg.OUTPUT_DIR = 0, str(tmp_path / "run")
    (tmp_path / "config.yaml").write_text(cfg.dump())
    train, val = write_shapes(tmp_path, "train", 600, seed=0), write_shapes(tmp_path, "val", 50, 1)
    run = start(
        ["--config-file", tmp_path / "config.yaml", "--train-data", train, "--val-data", val]
    )
    output = run.communicate()[0]
    assert run.returncode == 0, output
    scores = json.loads((tmp_path / "run/inference/scores.json").read_text())
    print(name, {task: f"AP {s['AP']:.1f}, AP50 {s['AP50']:.1f}" for task, s in scores.items()})
    assert min(task["AP50"] for task in scores.values()) > 85
