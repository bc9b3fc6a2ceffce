"""One way from a request to a run: stored configs, checkpoints as starts, and the scores."""

import json
import shutil
from collections import Counter

import pytest
import torch
import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import hooks

from acfpn_cli import train_main
from acfpn_d2 import InputError, Predictor, Trainer
from acfpn_d2.checkpoint import reading
from acfpn_d2.config import flatten
from acfpn_d2.data import read_dataset
from acfpn_d2.data.catalog import unregister
from acfpn_d2.training import Request, resolve

from .support import (
    TINY,
    CocoFile,
    config_for,
    detections,
    load,
    perfect_scores,
    refusal,
    scores,
    tiny_args,
)


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "run"), finished_run[1]


def command(*words):
    train_main(list(map(str, words)))


def config_of(folder):
    return flatten(yaml.safe_load((folder / "config.yaml").read_text()))


def train(cfg, stop_after=None):
    def stop(trainer):
        if trainer.iter + 1 == stop_after:
            raise KeyboardInterrupt

    trainer = Trainer(cfg)
    trainer.resume_or_load()
    trainer.register_hooks([hooks.CallbackHook(after_step=stop)])
    return trainer.train()


def test_the_command_and_the_trainer_come_to_the_same_plan(coco, tmp_path):
    typed = {"DATASETS.TRAIN": [str(coco.save())], "OUTPUT_DIR": tmp_path / "run"}
    plan = resolve(Request("demo", {**typed, "MODEL.DEVICE": "cpu"}))
    assert plan.cfg.is_frozen() and not (tmp_path / "run").exists()
    assert Trainer(plan.cfg).cfg == plan.cfg


def test_a_trainer_leaves_its_config_alone_and_gives_an_open_copy(coco, tmp_path):
    cfg = config_for(coco.save(), tmp_path, "MODEL.ROI_HEADS.NUM_CLASSES", 80)
    before, trainer = cfg.clone(), Trainer(cfg)
    trainer.cfg.MODEL.WEIGHTS = "model_final.pth"
    assert (cfg, trainer.cfg.MODEL.ROI_HEADS.NUM_CLASSES) == (before, 3)


@pytest.mark.parametrize("flags", [["--resume"], ["--eval-only", "--resume"]])
def test_a_resume_reads_its_checkpoint_once(run, monkeypatch, flags):
    folder, reads, read = run[0], Counter(), reading._read_file
    (folder / "model_final.pth").unlink()
    monkeypatch.setattr(reading, "_read_file", lambda file: reads.update([file.name]) or read(file))
    command(*flags, "OUTPUT_DIR", folder)
    assert reads["model_0000001.pth"] == max(reads.values()) == 1


def test_a_stored_config_is_never_fitted_again(coco, tmp_path):
    pairs = ("SOLVER.MAX_ITER", 3, "SOLVER.WARMUP_ITERS", 2, "SOLVER.CHECKPOINT_PERIOD", 1)
    train_main(tiny_args(tmp_path, coco.save(), *pairs, flags=["--config-file", "demo"]))
    before = config_of(tmp_path)
    (tmp_path / "model_final.pth").unlink()
    command("--resume", "OUTPUT_DIR", tmp_path)
    assert config_of(tmp_path) == before
    assert load(tmp_path / "model_final.pth")["iteration"] == 2


def test_the_command_resumes_a_python_run_with_its_data(coco, tmp_path):
    steps = ("SOLVER.RECIPE_GPUS", 8, "SOLVER.WARMUP_ITERS", 3, "SOLVER.CHECKPOINT_PERIOD", 2)
    with pytest.raises(KeyboardInterrupt):
        train(config_for(coco.save(), tmp_path, *steps, "SOLVER.STEPS", (30000,)), stop_after=2)
    before = config_of(tmp_path)
    unregister("tests_train"), unregister("tests_val")
    command("--resume", "OUTPUT_DIR", tmp_path)
    assert config_of(tmp_path) == before
    assert scores(tmp_path)["scored"]["steps"] == 4


def test_a_change_outlives_a_kill_before_the_next_checkpoint(run, capsys):
    file = run[0] / "config.yaml"
    file.write_text(file.read_text().replace("MAX_ITER: 4", "MAX_ITER: 5"))
    command("--resume", "OUTPUT_DIR", run[0])
    assert "SOLVER.MAX_ITER 5 (was 4)" in capsys.readouterr().out


def test_a_checkpoints_config_serves_a_new_run(finished_run, coco, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(finished_run[0] / "model_final.pth", "alone.pth")
    command("--train-data", coco.save(), "MODEL.WEIGHTS", "alone.pth")
    old, new = config_of(finished_run[0]), config_of(tmp_path / "output")
    changed = {key for key in old if old[key] != new[key]}
    assert changed == {"DATASETS.TRAIN", "DATASETS.TEST", "MODEL.WEIGHTS", "OUTPUT_DIR"}
    assert new["DATASETS.TEST"] == []


def test_without_any_config_the_ways_to_one_are_named(tmp_path, capsys):
    assert "--config-file" in refusal(capsys, ["OUTPUT_DIR", tmp_path])
    assert "no run to resume" in refusal(capsys, ["--resume", "OUTPUT_DIR", tmp_path])


def test_no_evaluation_replaces_another_and_each_says_what_it_is_of(run, coco, monkeypatch):
    folder, data = run
    first = {file.name: file.read_bytes() for file in (folder / "inference").iterdir()}
    del coco.annotations[0]
    for name in ("model_0000001.pth", "model_best.pth"):
        weights = ("MODEL.WEIGHTS", folder / name)
        command("--eval-only", "--val-data", coco.save(), *weights, "OUTPUT_DIR", folder)
    assert {file.name: file.read_bytes() for file in (folder / "inference-1").iterdir()} == first
    files = [folder / name / "scores.json" for name in ("inference-1", "inference-2", "inference")]
    scored = [json.loads(file.read_text())["scored"] for file in files]
    assert [(one["weights"], one["steps"], one["data"][0]["labels"]) for one in scored] == [
        (str(finished_run_of(data) / "model_final.pth"), 4, str(data)),
        (str(folder / "model_0000001.pth"), 2, str(coco.save())),
        (str(folder / "model_best.pth"), 4, str(coco.save())),
    ]

    monkeypatch.chdir(folder.parent)
    for _ in range(2):
        command("--eval-only", "--val-data", data, *weights)
    assert len(list(folder.parent.glob("output/*/scores.json"))) == 2


def finished_run_of(data):
    return data.parent.parent / "run"


def test_a_runs_own_evaluations_keep_one_folder_and_spare_others(coco, tmp_path):
    cfg = config_for(coco.save(), tmp_path, "TEST.EVAL_PERIOD", 1, "TEST.AUG.ENABLED", True)
    cfg.TEST.AUG.MIN_SIZES = (48,)
    with pytest.raises(KeyboardInterrupt):
        train(cfg, stop_after=2)
    assert scores(tmp_path)["scored"]["weights"] == str(tmp_path / "model_0000001.pth")
    assert "segm_TTA" in train(cfg)
    kept = sorted(path.parent.name for path in tmp_path.glob("*/coco_instances_results.json"))
    assert kept == ["inference", "inference-1", "inference_TTA"]

    Trainer.test(cfg, Trainer.build_model(cfg))  # of other weights than scores.json names
    assert not (tmp_path / "inference/scores.json").exists()
    assert "segm_TTA" in json.loads((tmp_path / "inference-2/scores.json").read_text())


@pytest.mark.parametrize("config", ["config.yaml", "a copy", "the user's", "moved"])
def test_a_runs_config_scores_its_end_and_not_its_start(finished_run, tmp_path, config):
    start, folder = finished_run[0] / "model_0000001.pth", tmp_path / "run"
    file = tmp_path / "mine.yaml"
    file.write_text(f"_BASE_: {TINY}\nMODEL: {{WEIGHTS: {start}}}\nOUTPUT_DIR: {folder}")
    data = ["--train-data", finished_run[1], "--val-data", finished_run[1]]
    command("--config-file", file, *data)
    expected = detections(folder)
    if config == "a copy":
        shutil.copy(folder / "config.yaml", file)
    elif config != "the user's":
        folder = folder.rename(tmp_path / "moved") if config == "moved" else folder
        file = folder / "config.yaml"
    command("--eval-only", "--config-file", file, *data)
    assert scores(folder)["scored"]["weights"] == str(folder / "model_final.pth")
    assert (folder / "inference-1").exists() and detections(folder) == expected

    command(
        "--eval-only", "--config-file", file, *data, "MODEL.WEIGHTS", start, "OUTPUT_DIR", folder
    )
    assert detections(folder) != expected


def test_a_config_that_names_other_weights_scores_those(run):
    folder, file = run[0], run[0] / "config.yaml"
    file.write_text(file.read_text().replace("WEIGHTS: ''", f"WEIGHTS: {folder}/model_0000001.pth"))
    command("--eval-only", "--config-file", file, "OUTPUT_DIR", folder)
    assert scores(folder)["scored"]["steps"] == 2


@pytest.mark.parametrize("name", ["mask_rcnn_acfpn_R101", "finetune/mask_rcnn"])
def test_a_shipped_configs_start_is_not_scored(name, coco, tmp_path, capsys):
    args = ["--eval-only", "--config-file", name, "--val-data", coco.save()]
    assert "no trained detector" in refusal(capsys, [*args, "OUTPUT_DIR", tmp_path])


def test_weights_are_judged_by_their_content_and_not_their_name(finished_run, tmp_path, capsys):
    (folder := tmp_path / "ImageNetPretrained").mkdir()
    args = ["--eval-only", "--val-data", finished_run[1], "OUTPUT_DIR", tmp_path, "MODEL.WEIGHTS"]
    command(*args, shutil.copy(finished_run[0] / "model_final.pth", folder))
    assert detections(tmp_path) == detections(finished_run[0])
    torch.save({"stem.conv1.weight": torch.ones(1)}, tmp_path / "resnet.pth")
    assert "no trained detector" in refusal(capsys, [*args, tmp_path / "resnet.pth"])


@pytest.mark.parametrize("change", ["other data", "edited labels", "test size", "an old best"])
@pytest.mark.parametrize(("rescored", "best"), [(17.0, (78.0, 5)), (90.0, (90.0, 3))])
def test_best_means_best_on_todays_data(coco, tmp_path, monkeypatch, change, rescored, best):
    seen = []

    def test(_, cfg, model):
        seen.append(model.roi_heads.mask_head.predictor.weight.clone())
        return {"segm": {"AP": [95.0, rescored, 78.0][len(seen) - 1]}}

    monkeypatch.setattr(Trainer, "test", test)
    data, folder = coco.save(), tmp_path / "run"
    train_main(tiny_args(folder, data))
    flags, pairs = [], []
    if change == "other data":
        flags = ["--val-data", CocoFile(tmp_path / "other", count=3).save()]
    elif change == "edited labels":
        coco.annotations[0]["bbox"][0] += 1
        coco.save()
    elif change == "test size":
        pairs = ["INPUT.MIN_SIZE_TEST", 96]
    else:
        old = load(folder / "model_best.pth")
        del old["scored_on"], old["datasets"]
        torch.save(old, folder / "model_best.pth")
    command("--resume", *flags, "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", 6, *pairs)

    kept, key = load(folder / "model_best.pth"), "roi_heads.mask_head.predictor.weight"
    assert (kept["score"], kept["iteration"]) == best
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[1], seen[2])
    assert torch.equal(seen[2], load(folder / "model_final.pth")["model"][key])
    assert torch.equal(kept["model"][key], seen[2 if best[0] == 78 else 0])


def test_edited_labels_are_reported_on_a_resume(coco, tmp_path, capsys):
    train_main(tiny_args(tmp_path / "run", coco.save()))
    for edited in (False, True):
        coco.annotations[0]["bbox"][0] += edited
        coco.save()
        command("--resume", "OUTPUT_DIR", tmp_path / "run")
        output = capsys.readouterr().out
        assert ("labels or images of" in output) == ("scored again" in output) == edited


def test_labels_from_a_function_are_never_scored_from_a_stale_copy(coco, tmp_path, request):
    records, cfg = read_dataset(coco.save()).records(), config_for(coco.save(), tmp_path)
    DatasetCatalog.register("tests_function", lambda: records)
    MetadataCatalog.get("tests_function").thing_classes = [c["name"] for c in coco.categories]
    request.addfinalizer(lambda: unregister("tests_function"))
    cfg.DATASETS.TEST = ("tests_function",)
    assert perfect_scores(cfg, coco.annotations, range(1, 7))["bbox"]["AP"] == pytest.approx(100)
    records[0]["annotations"][0]["category_id"] = 1
    assert perfect_scores(cfg, coco.annotations, range(1, 7))["bbox"]["AP"] < 95


def test_an_error_from_a_loaders_worker_is_the_plain_message(coco, tmp_path):
    cfg = config_for(coco.save(), tmp_path, "DATALOADER.NUM_WORKERS", 1)
    coco.image(1).write_bytes(b"")
    with pytest.raises(InputError) as refused:
        list(Trainer.build_test_loader(cfg, "tests_val"))
    assert str(refused.value) == f"{coco.image(1)} is not an image that Pillow can read."


def test_evaluation_takes_a_checkpoints_keypoint_sigmas(finished_run, tmp_path):
    content = load(finished_run[0] / "model_final.pth")
    content["config"] = content["config"].replace("OKS_SIGMAS: []", "OKS_SIGMAS: [0.1]")
    torch.save(content, file := tmp_path / "model.pth")
    assert Predictor.from_checkpoint(file).cfg.TEST.KEYPOINT_OKS_SIGMAS == [0.1]
