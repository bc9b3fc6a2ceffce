"""Detectors learn the demo's shapes. The demo's own is a quick test; the rest: pytest -m slow -s"""

import pytest

from acfpn_cli import main
from acfpn_d2.config import assign, default_config, flatten
from acfpn_d2.config.files import read_layers
from acfpn_d2.data.shapes import write_shapes

from .support import ROOT, scores, start, tiny_config

LONGER = {"SOLVER.MAX_ITER": 1500, "SOLVER.STEPS": [1300]}  # these tell the classes apart later
DETECTORS = {
    "cascade_mask_rcnn_acfpn_R50": {},
    "mask_panet_acfpn_R50": {"MODEL.ROI_MASK_HEAD.NORM": "BN", **LONGER},
    "retinanet_acfpn_R50": {"MODEL.RETINANET.NUM_CONVS": 2, **LONGER},
    "baselines/faster_rcnn_detnet59": {},
}


def test_the_demos_detector_learns(tmp_path, device):
    """Half of the demo's steps, which find the shapes but still confuse them. Untrained is 0."""
    half = ["SOLVER.MAX_ITER", "300", "SOLVER.STEPS", "(250,)", "MODEL.DEVICE", device]
    main(["demo", "--output", str(tmp_path), *half])
    found = scores(tmp_path)
    assert min(found["bbox"]["AP50"], found["segm"]["AP50"]) > 30


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_it_learns_the_shapes(name, tmp_path):
    _, narrowing = read_layers(ROOT / "configs/demo.yaml", flatten(default_config()))[-1]
    cfg = tiny_config(file=ROOT / f"configs/{name}.yaml")
    assign(cfg, narrowing | {"DATASETS.FIT_DEFAULTS": False} | DETECTORS[name])
    cfg.OUTPUT_DIR = str(tmp_path / "run")
    (tmp_path / "config.yaml").write_text(cfg.dump())
    train, val = write_shapes(tmp_path, "train", 600, seed=0), write_shapes(tmp_path, "val", 50, 1)
    run = start(
        ["--config-file", tmp_path / "config.yaml", "--train-data", train, "--val-data", val]
    )
    output = run.communicate()[0]
    assert run.returncode == 0, output
    found = {task: own for task, own in scores(tmp_path / "run").items() if task != "scored"}
    print(name, {task: f"AP {s['AP']:.1f}, AP50 {s['AP50']:.1f}" for task, s in found.items()})
    assert min(task["AP50"] for task in found.values()) > 85
