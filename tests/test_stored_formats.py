"""What a release saved opens in every later one. Never regenerate the files under stored/."""

import json
import shutil

import pytest

from acfpn_cli import train_main

from .support import CLASSES, ROOT, detections, load

FORMATS = sorted((ROOT / "tests/stored").iterdir())


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_a_stored_checkpoint_gives_its_scores(stored, coco):
    weights = ["MODEL.WEIGHTS", str(stored / "model_final.pth"), "MODEL.DEVICE", "cpu"]
    train_main(["--eval-only", "--val-data", str(coco.save()), *weights, "OUTPUT_DIR", str(stored)])
    expected = json.loads((stored / "scores.json").read_text())
    assert [row["score"] for row in detections(stored)] == pytest.approx(expected, abs=1e-3)


def test_a_stored_run_goes_on(stored, coco):
    data = ["--train-data", str(coco.save()), "--val-data", str(coco.save())]
    train_main(["--resume", *data, "OUTPUT_DIR", str(stored), "SOLVER.MAX_ITER", "62"])
    checkpoint = load(stored / "model_final.pth")
    assert "KEEP_CONTRAST: false" in checkpoint["config"]
    assert "RANDOM_FLIP: horizontal" in checkpoint["config"]
    assert "FIXED_LIMITS:\n  - TEST.DETECTIONS_PER_IMAGE\n" in checkpoint["config"]
    assert (checkpoint["iteration"], checkpoint["class_names"]) == (61, CLASSES)
