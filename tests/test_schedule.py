import pytest
import yaml

from acfpn_cli import train_main
from acfpn_d2.config import assign
from acfpn_d2.engine import schedule
from acfpn_d2.engine.config_files import read_config

from .support import ROOT, tiny_args

R50 = ROOT / "configs/mask_rcnn_acfpn_R50.yaml"


def scaled(world_size, *pairs, file=R50):
    cfg, layers = read_config(str(file), [str(word) for word in pairs], {})
    assign(cfg, schedule.scaled_to_batch(cfg, layers, world_size))
    assign(cfg, schedule.shortened(cfg, layers[-1]))
    solver = cfg.SOLVER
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


def test_a_value_belongs_to_the_batch_of_its_own_file(tmp_path):
    file = tmp_path / "mine.yaml"
    solver = "SOLVER:\n  IMS_PER_BATCH: 4\n  MAX_ITER: 400000\n"
    file.write_text(f"_BASE_: {R50}\n{solver}", encoding="utf-8-sig", newline="\r\n")
    assert scaled(1, file=file) == (4, 0.005, 400000, (240000, 320000), 4000)


def test_epochs_set_the_schedule_and_the_saved_config_is_not_scaled_again(coco, tmp_path, capsys):
    del coco.annotations[:2]  # the image without objects is not trained on
    train_main(tiny_args(tmp_path, coco.save(), "SOLVER.IMS_PER_BATCH", 1, flags=["--epochs", 2]))
    assert "SOLVER.BASE_LR 0.005" in capsys.readouterr().out
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["TEST"]["EVAL_PERIOD"] == 5
    assert scaled(1, file=tmp_path / "config.yaml") == (1, 0.005, 10, (7, 9), 1)


def test_text_settings_stay_text():
    cfg, _ = read_config(str(R50), ["OUTPUT_DIR", "2024", "SOLVER.BASE_LR", "1"], {})
    assert (cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR) == ("2024", 1.0)
