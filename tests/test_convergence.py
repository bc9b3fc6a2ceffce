"""Detectors learn the demo's shapes. That takes minutes: pytest -m slow -s"""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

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


@pytest.mark.slow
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


def write_darts(folder, count, seed):
    """Darts that point up, to within 45 degrees, with a keypoint on each corner, and no masks."""
    rng, images, annotations = np.random.default_rng(seed), [], []
    folder.mkdir()
    for number in range(count):
        picture = Image.fromarray(rng.integers(0, 90, (128, 128, 3), dtype=np.uint8))
        for centre in rng.permutation([32 + 32j, 96 + 32j, 32 + 96j, 96 + 96j])[
            : rng.integers(1, 4)
        ]:
            spoke = rng.uniform(18, 26) * np.exp(1j * np.radians(rng.uniform(-135, -45)))
            corners = (
                centre + rng.uniform(-4, 4) + spoke * np.array([1, -0.7 - 0.6j, -0.2, -0.7 + 0.6j])
            )
            points = np.stack([corners.real, corners.imag], axis=1).round()
            colour = tuple(rng.integers(130, 255, 3).tolist())
            ImageDraw.Draw(picture).polygon(points.ravel().tolist(), colour)
            box = [*points.min(0).tolist(), *(np.ptp(points, axis=0) + 1).tolist()]
            triples = [value for x, y in points.tolist() for value in (x, y, 2)]
            annotations.append(
                {"image_id": number, "category_id": 1, "bbox": box, "keypoints": triples}
            )
        picture.save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
    dart = {"id": 1, "name": "dart", "keypoints": ["tip", "left_wing", "notch", "right_wing"]}
    content = {"images": images, "annotations": annotations, "categories": [dart]}
    (folder / "labels.json").write_text(json.dumps(content))
    return str(folder)


@pytest.mark.slow
def test_it_learns_keypoints_with_no_config(tmp_path):
    """It downloads timm's weights. Flips are on, so a wrong swap would confuse the wings."""
    data = ["--train-data", write_darts(tmp_path / "darts", 300, seed=0)]
    quick = ["MODEL.TIMM.NAME", "convnext_pico.d1_in1k", "SOLVER.MAX_ITER", "300", "SEED", "0"]
    main(["train", *data, *quick, "OUTPUT_DIR", str(tmp_path / "run")])
    assert scores(tmp_path / "run")["keypoints"]["AP"] > 70
