import shutil

import pytest
import yaml

from acfpn_cli import train_main
from acfpn_d2.config import CONFIG_DIR, Draft
from acfpn_d2.training import schedule

from .support import ROOT, tiny_args

R50 = ROOT / "configs/mask_rcnn_acfpn_R50.yaml"


def scaled(world_size, *pairs, file=R50):
    draft = Draft(file)
    draft.put_typed(dict(zip(pairs[::2], map(str, pairs[1::2]), strict=True)))
    schedule.fit_to_batch(draft, world_size, None)
    schedule.fit_to_length(draft)
    solver = draft.cfg.SOLVER
    return solver.IMS_PER_BATCH, solver.BASE_LR, solver.MAX_ITER, solver.STEPS, solver.WARMUP_ITERS


@pytest.mark.parametrize(
    ("world_size", "pairs", "expected"),
    [
        (8, (), (16, 0.02, 90000, (60000, 80000), 1000)),
        (16, (), (16, 0.02, 90000, (60000, 80000), 1000)),
        (4, (), (8, 0.01, 180000, (120000, 160000), 2000)),
        (1, ("SOLVER.IMS_PER_BATCH", 16), (16, 0.02, 90000, (60000, 80000), 1000)),
        (8, ("SOLVER.IMS_PER_BATCH", 32), (32, 0.04, 45000, (30000, 40000), 500)),
        (1, ("SOLVER.BASE_LR", 0.005), (2, 0.005, 720000, (480000, 640000), 8000)),
        (1, ("SOLVER.MAX_ITER", 900), (2, 0.0025, 900, (600, 800), 90)),
        (1, ("SOLVER.MAX_ITER", 900, "SOLVER.STEPS", (5,)), (2, 0.0025, 900, (5,), 90)),
        (1, ("SOLVER.MAX_ITER", 1), (2, 0.0025, 1, (), 0)),
    ],
)
def test_the_recipe_follows_the_batch(world_size, pairs, expected):
    assert scaled(world_size, *pairs) == expected


@pytest.mark.parametrize(
    ("solver", "pairs", "expected"),
    [
        ("BASE_LR: 0.001, MAX_ITER: 3000", (), (2, 0.001, 3000, (2000, 2667), 300)),
        ("IMS_PER_BATCH: 4, MAX_ITER: 400000", (), (4, 0.005, 400000, (240000, 320000), 4000)),
        ("MAX_ITER: 1500, WARMUP_ITERS: 1000", (), (2, 0.0025, 1500, (1000, 1333), 1000)),
        ("BASE_LR: 0.02, STEPS: [70]", ("SOLVER.MAX_ITER", 90), (2, 0.02, 90, (70,), 9)),
        (
            "IMS_PER_BATCH: 8, BASE_LR: 0.03",
            ("SOLVER.IMS_PER_BATCH", 4),
            (4, 0.03, 360000, (240000, 320000), 4000),
        ),
    ],
)
def test_only_shipped_values_are_scaled(tmp_path, solver, pairs, expected):
    (file := tmp_path / "mine.yaml").write_text(f"_BASE_: {R50}\nSOLVER: {{{solver}}}\n")
    assert scaled(1, *pairs, file=file) == expected
    (leaf := tmp_path / "leaf.yaml").write_text("_BASE_: mine.yaml\n")
    assert scaled(1, *pairs, file=leaf) == expected


def test_a_file_is_shipped_by_its_content_and_not_its_folder(tmp_path, monkeypatch):
    copy = shutil.copytree(CONFIG_DIR, tmp_path / "configs")
    assert scaled(1, file=copy / R50.name) == scaled(1)
    edited = copy / "finetune/mask_rcnn.yaml"
    edited.write_text(edited.read_text().replace("MAX_ITER: 500", "MAX_ITER: 3000"))
    assert scaled(1, file=edited)[:3] == (2, 0.0025, 3000)

    monkeypatch.setattr("acfpn_d2.config.files.CONFIG_DIR", copy)
    (copy / "mine.yaml").write_text(f"_BASE_: {R50.name}\nSOLVER: {{BASE_LR: 0.001}}\n")
    assert scaled(1, file=copy / "mine.yaml")[:2] == (2, 0.001)


def test_the_demo_keeps_its_batch():
    assert scaled(1, file="demo") == (4, 0.02, 600, (500,), 50)


def test_epochs_set_the_schedule_and_the_saved_config_is_not_scaled_again(coco, tmp_path, capsys):
    del coco.annotations[:2], coco.images[0]
    flags = ["--config-file", "demo", "--epochs", 2]
    train_main(tiny_args(tmp_path, coco.save(), "SOLVER.IMS_PER_BATCH", 1, flags=flags))
    assert "SOLVER.BASE_LR 0.005" in capsys.readouterr().out
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["TEST"]["EVAL_PERIOD"] == 5
    assert scaled(1, file=tmp_path / "config.yaml") == (1, 0.005, 10, (7, 9), 1)
