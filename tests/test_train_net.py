"""train_net.py as users type it."""

import json
import os
import shutil

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.engine import DefaultPredictor
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import build_model

from acfpn_cli import main, train_main
from acfpn_d2 import InputError
from acfpn_d2.data import read_image

from .support import (
    CLASSES,
    ROOT,
    TINY,
    detections,
    load,
    refusal,
    scores,
    start,
    tiny_args,
    tiny_config,
)

R50 = ROOT / "configs/mask_rcnn_acfpn_R50.yaml"
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def evaluation_args(weights, data, output_dir, *pairs, config=R50):
    flags = ["--config-file", config, "--eval-only", "--val-data", data]
    weights = [] if "MODEL.WEIGHTS" in pairs else ["MODEL.WEIGHTS", weights]
    settings = [*weights, "MODEL.DEVICE", "cpu", "OUTPUT_DIR", output_dir, *pairs]
    return [str(word) for word in (*flags, *settings)]


def test_a_run_leaves_its_checkpoint_metrics_and_scores(finished_run):
    folder, _ = finished_run
    checkpoint = load(folder / "model_final.pth")
    assert (checkpoint["acfpn_format"], checkpoint["iteration"]) == (1, 3)
    assert checkpoint["class_names"] == CLASSES
    assert checkpoint["config"] == (folder / "config.yaml").read_text()
    assert len(checkpoint["model"]["roi_heads.box_predictor.cls_score.bias"]) == 4
    assert next(folder.glob("events.out.tfevents.*")).stat().st_size > 500
    assert "segm/AP" in (folder / "metrics.json").read_text()
    assert list(scores(folder)) == ["bbox", "segm", "scored"]
    assert "ContextExtractionModule" in (folder / "log.txt").read_text()


@pytest.mark.parametrize("config", [R50, ""], ids=["another config", "no config"])
def test_evaluation_takes_the_model_from_its_checkpoint(finished_run, tmp_path, config):
    folder, data = finished_run
    train_main(evaluation_args(folder / "model_final.pth", data, tmp_path, config=config))
    assert len(detections(folder)) == 60
    assert detections(tmp_path) == detections(folder)


def test_the_stock_predictor_gives_the_evaluations_detections(finished_run):
    folder, data = finished_run
    cfg = tiny_config("MODEL.WEIGHTS", str(folder / "model_final.pth"), file=folder / "config.yaml")
    instances = DefaultPredictor(cfg)(read_image(str(data.parent / "images/img1.png")))["instances"]
    rows = instances_to_coco_json(instances, 1)
    for row, expected in zip(rows, detections(folder)[:10], strict=True):
        assert row["bbox"] == pytest.approx(expected["bbox"], abs=1e-3)
        assert row["score"] == pytest.approx(expected["score"], abs=1e-5)
        assert row["category_id"] + 1 == expected["category_id"]


def test_the_stock_predictor_refuses_another_class_count(finished_run):
    folder, data = finished_run
    predictor = DefaultPredictor(tiny_config("MODEL.WEIGHTS", str(folder / "model_final.pth")))
    with pytest.raises(InputError, match="NUM_CLASSES"):
        predictor(read_image(str(data.parent / "images/img1.png")))


def test_a_checkpoint_of_the_stock_trainer_is_evaluated(finished_run, tmp_path, capsys):
    folder, data = finished_run
    model = build_model(tiny_config(file=folder / "config.yaml"))
    model.load_state_dict(load(folder / "model_final.pth")["model"])
    DetectionCheckpointer(model, str(tmp_path)).save("stock")
    train_main(evaluation_args(tmp_path / "stock.pth", data, tmp_path, config=TINY))
    assert "names no classes" in capsys.readouterr().out
    assert detections(tmp_path) == detections(folder)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (("MODEL.ROI_HEADS.NUM_CLASSES", 2), "NUM_CLASSES 3"),
        (("MODEL.RESNETS.DEPTH", 101), "DEPTH 50"),
        (("MODEL.RESNETS.RES5_DILATION", 1), "RES5_DILATION 2"),
        (("MODEL.WEIGHTS", ""), "no weights"),
        (("MODEL.WEIGHTS", "absent.pth"), "no such file"),
    ],
)
def test_evaluation_refuses_another_model(finished_run, tmp_path, capsys, pairs, message):
    folder, data = finished_run
    args = evaluation_args(folder / "model_final.pth", data, tmp_path, *pairs)
    assert message in refusal(capsys, args)


def test_evaluating_with_resume_honours_the_weights_and_leaves_the_run(
    finished_run, tmp_path, capsys
):
    folder, data = shutil.copytree(finished_run[0], tmp_path / "run"), finished_run[1]
    config = (folder / "config.yaml").read_bytes()
    flags = ["--eval-only", "--resume"]
    train_main(tiny_args(folder, data, "MODEL.WEIGHTS", folder / "model_0000001.pth", flags=flags))
    assert detections(folder) != detections(finished_run[0])
    train_main([*flags, "OUTPUT_DIR", str(folder)])
    assert detections(folder) == detections(finished_run[0])
    assert (folder / "config.yaml").read_bytes() == config


def test_test_time_augmentation(finished_run, tmp_path):
    folder, data = finished_run
    augment = ("TEST.AUG.ENABLED", True, "TEST.AUG.MIN_SIZES", (48, 96))
    train_main(evaluation_args(folder / "model_final.pth", data, tmp_path, *augment))
    assert list(scores(tmp_path)) == ["bbox", "segm", "bbox_TTA", "segm_TTA", "scored"]
    augmented = json.loads((tmp_path / "inference_TTA/coco_instances_results.json").read_text())
    assert augmented and augmented != detections(tmp_path)


def test_coco_is_found_under_detectron2_datasets_and_the_console_is_short(coco, tmp_path):
    coco.categories = [{"id": c["id"], "name": c["name"]} for c in COCO_CATEGORIES if c["isthing"]]
    for split in ("train2017", "val2017"):
        coco.save(f"annotations/instances_{split}.json")
        shutil.copytree(coco.folder / "images", coco.folder / split)
    coco.folder.rename(tmp_path / "coco")
    args = ["--config-file", TINY, "OUTPUT_DIR", tmp_path / "run", "DATALOADER.NUM_WORKERS", "1"]
    run = start(args, env={**os.environ, "DETECTRON2_DATASETS": str(tmp_path)})
    output = run.communicate()[0]
    assert run.returncode == 0, output
    assert "Results on coco_2017_val" in output
    assert "Traceback" not in output and len(output.splitlines()) < 20
    assert len(load(tmp_path / "run/model_final.pth")["class_names"]) == 80


@pytest.mark.parametrize(
    ("flags", "pairs", "message"),
    [
        (["--num-gpus", 64], ["MODEL.DEVICE", "cuda"], "--num-gpus is 64"),
        (["--num-gpus", 3], ["SOLVER.IMS_PER_BATCH", 4], "multiple of the number of processes"),
        (["--num-machines", 2], [], "--dist-url"),
        (["--val-data", "absent.json"], [], "absent.json: No such file"),
        (["--config-file", "absent.yaml"], [], "named absent.yaml"),
        (["--epochs", 2], ["SOLVER.MAX_ITER", 9], "--epochs and SOLVER.MAX_ITER"),
        ([], ["SOLVER.BASELR", 1], "Did you mean SOLVER.BASE_LR?"),
        ([], ["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER is 'many'"),
        ([], ["SOLVER.MAX_ITER"], "pairs"),
        ([], ["SOLVER.STEPS", (3, 2)], "SOLVER.STEPS (3, 2)"),
        ([], ["SOLVER.AMP.ENABLED", True], "needs a GPU"),
        ([], ["MODEL.ROI_HEADS.NUM_CLASSES", 2], "NUM_CLASSES 3"),
        ([], ["MODEL.ACFPN.AM.POOLING", "mean"], "MODEL.ACFPN.AM.POOLING"),
        ([], ["MODEL.WEIGHTS", "absent.pth"], "no such file"),
        ([], ["TEST.AUG.ENABLED", True, "MODEL.KEYPOINT_ON", True], "TEST.AUG"),
    ],
)
def test_a_mistake_stops_before_training(finished_run, tmp_path, capsys, flags, pairs, message):
    assert message in refusal(capsys, tiny_args(tmp_path, finished_run[1], *pairs, flags=flags))
    assert not list(tmp_path.glob("*.pth"))


def test_a_missing_builtin_dataset_names_the_variable(tmp_path, capsys):
    if os.path.exists(os.path.join(os.getenv("DETECTRON2_DATASETS", "datasets"), "coco")):
        pytest.skip("COCO is there")
    assert "DETECTRON2_DATASETS" in refusal(capsys, ["--config-file", R50, "OUTPUT_DIR", tmp_path])


@needs_no_gpu
def test_without_a_gpu_the_cpu_is_used_unless_cuda_is_asked_for(finished_run, tmp_path, capsys):
    folder, data = finished_run
    args = ["--eval-only", "--val-data", data, "MODEL.WEIGHTS", folder / "model_final.pth"]
    args = [str(word) for word in (*args, "OUTPUT_DIR", tmp_path)]
    train_main(args)
    assert "runs on the CPU" in capsys.readouterr().out
    assert "No GPU" in refusal(capsys, [*args, "MODEL.DEVICE", "cuda"])


@pytest.mark.cuda
@pytest.mark.parametrize("amp", [False, True])
def test_training_on_a_gpu(finished_run, tmp_path, amp):
    pairs = ("MODEL.DEVICE", "cuda", "SOLVER.AMP.ENABLED", amp, "SOLVER.MAX_ITER")
    train_main(tiny_args(tmp_path, finished_run[1], *pairs, 20))
    train_main(tiny_args(tmp_path, finished_run[1], *pairs, 60, flags=["--resume"]))
    rows = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    losses = [row["total_loss"] for row in rows if "total_loss" in row]
    assert losses[-1] < losses[0]


def test_fine_tuning_takes_the_conventions_and_class_order_of_its_weights(
    finished_run, coco, tmp_path
):
    for record, key in [(c, "id") for c in coco.categories] + [
        (a, "category_id") for a in coco.annotations
    ]:
        record[key] = 4 - record[key]
    config = tmp_path / "other.yaml"
    config.write_text(f"_BASE_: {TINY}\nMODEL:\n  RESNETS:\n    STRIDE_IN_1X1: True\n")
    weights = ("MODEL.WEIGHTS", finished_run[0] / "model_final.pth")
    for name, data in (("reversed", coco.save()), ("clean", finished_run[1])):
        train_main(tiny_args(tmp_path / name, data, *weights, flags=["--config-file", config]))
    renumbered, clean = (
        load(tmp_path / name / "model_final.pth") for name in ("reversed", "clean")
    )
    assert renumbered["class_names"] == CLASSES
    assert "STRIDE_IN_1X1: false" in renumbered["config"]
    torch.testing.assert_close(renumbered["model"], clean["model"], atol=1e-3, rtol=1e-3)


def test_the_demo_runs_twice(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("acfpn_cli.demo._TRAIN_IMAGES", 8)
    monkeypatch.setattr("acfpn_cli.demo._VAL_IMAGES", 2)
    for folder in ("demo", "demo-2"):
        main(["demo", "--output", str(tmp_path / "demo"), "SOLVER.MAX_ITER", "3"])
        assert "mask AP" in capsys.readouterr().out
        assert len(list((tmp_path / folder / "pictures").glob("*.jpg"))) == 2
