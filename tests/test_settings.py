"""Whatever is written or typed takes effect or is refused."""

import json
import os
import subprocess
import sys

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import transforms
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor, get_config
from acfpn_d2.config import CONFIG_DIR, Draft, default_config, flatten
from acfpn_d2.config.files import SHIPPED
from acfpn_d2.config.roles import listed_role
from acfpn_d2.data.resize import size_within
from acfpn_d2.training import Request, resolve

from .support import (
    CLASSES,
    ROOT,
    TINY,
    CocoFile,
    checkpoint_of,
    load,
    refusal,
    scores,
    tiny_args,
    tiny_config,
)

STORED = ROOT / "tests/stored/format_1/model_final.pth"


def own_file(tmp_path, text, encoding="utf-8"):
    (file := tmp_path / "mine.yaml").write_text(f"_BASE_: {TINY}\n{text}\n", encoding=encoding)
    return file


def test_every_key_of_ours_has_a_role():
    ours = flatten(default_config()).keys() - flatten(get_cfg()).keys()
    assert len(ours) > 15
    assert [key for key in ours if listed_role(key) is None] == []
    assert listed_role("MODEL.A_NEW_KEY") is None


def test_the_list_of_shipped_configs_is_whole():
    files = CONFIG_DIR.rglob("*.yaml")
    assert sorted(str(file.relative_to(CONFIG_DIR).with_suffix("")) for file in files) == SHIPPED


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_reads_as_detectron2_reads_it(name):
    assert get_config(name) == tiny_config(file=CONFIG_DIR / f"{name}.yaml")


@pytest.mark.parametrize(
    "name", ["mask_rcnn.yaml", "finetune/mask_rcnn.yaml", "configs/demo.yaml", "demo.yml"]
)
def test_a_missing_file_is_never_a_shipped_config(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"no file named {name}" in refusal(capsys, ["--config-file", name])
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SOLVER:\n  BASE_LR:", "SOLVER.BASE_LR has no value"),
        ("MODEL:\n  WEIGHTS:  # later", "MODEL.WEIGHTS has no value"),
        ("SOLVER:", "SOLVER has no value"),
        ("SOLVER: {MAX_ITER: null}", "SOLVER.MAX_ITER is None"),
        ("SOLVER: {MAX_ITER: None}", "SOLVER.MAX_ITER is 'None'"),
        ("OUTPUT_DIR: ~", "OUTPUT_DIR is None"),
        ("SOLVER: {MAX_ITER: 9}\nSOLVER: {BASE_LR: 0.1}", "SOLVER stands twice"),
        ("SOLVER: {MAX_ITER: 9, MAX_ITER: 8}", "SOLVER.MAX_ITER stands twice"),
        ("SOLVER: {MAX_ITER: yes}", "SOLVER.MAX_ITER is True"),
        ("SOLVER: {BASELR: 0.1}", "Did you mean SOLVER.BASE_LR"),
        ("SEED: !!python/object/apply:os.getpid []", "constructor"),
        ("SOLVER: [", "line 3"),
    ],
)
def test_a_yaml_that_would_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"(?s)mine.yaml.*{cause}"):
        Draft(own_file(tmp_path, text))


def test_a_missing_or_circular_base_is_named(tmp_path):
    for base, cause in (("absent.yaml", "absent.yaml: No such file"), ("a.yaml", "its own _BASE_")):
        (tmp_path / "a.yaml").write_text(f"_BASE_: {base}")
        with pytest.raises(InputError, match=cause) as refused:
            Draft(tmp_path / "a.yaml")
        assert len(str(refused.value)) < 500


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_stays_text_and_numbers_are_numbers(tmp_path, encoding):
    text = (
        "OUTPUT_DIR: 2024\nSOLVER: {BASE_LR: 1e-3, GAMMA: 1}\nMODEL:\n  CLASS_NAMES: [no, 007, é]"
    )
    draft = Draft(own_file(tmp_path, text, encoding))
    cfg = draft.cfg
    assert (cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR, cfg.SOLVER.GAMMA) == ("2024", 0.001, 1.0)
    assert cfg.MODEL.CLASS_NAMES == ["no", "007", "é"]
    draft.put_typed({"OUTPUT_DIR": "1e3", "SOLVER.BASE_LR": "1", "SOLVER.STEPS": "1,2"})
    assert (cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR, cfg.SOLVER.STEPS) == ("1e3", 1.0, (1, 2))


def test_a_utf8_config_and_class_train_in_an_ascii_locale(coco, tmp_path):
    coco.categories[0]["name"] = "клин"
    file = own_file(tmp_path, "# 16 × 16\nMODEL:\n  CLASS_NAMES: [kite, block, клин]")  # noqa: RUF001
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    args = tiny_args(tmp_path / "run", coco.save(), flags=["--config-file", file])
    command = [sys.executable, ROOT / "train_net.py", *args]
    run = subprocess.run(command, env=os.environ | ascii_only, capture_output=True, text=True)
    assert run.returncode == 0 and "Error" not in run.stderr, run.stderr
    assert load(tmp_path / "run/model_final.pth")["class_names"] == ["kite", "block", "клин"]


def test_a_saved_config_opens_whole_whatever_keys_its_program_had(tmp_path):
    cfg = tiny_config()
    cfg.SOLVER.ANOTHER_KEY, cfg.INPUT.MIN_SIZE_TRAIN, cfg.MODEL.WEIGHTS = 3, 64, None
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert Draft(tmp_path / "config.yaml").values() == flatten(cfg)


def test_repeated_data_flags_all_count(coco, tmp_path):
    more = CocoFile(tmp_path / "more")
    more.categories[0]["name"] = "ring"
    first, second = coco.save(), more.save("more.json")
    flags = ["--train-data", second, "--val-data", second, "--epochs", 1]
    train_main(tiny_args(tmp_path / "run", first, flags=flags))
    checkpoint = load(tmp_path / "run/model_final.pth")
    assert (checkpoint["iteration"] + 1, checkpoint["class_names"]) == (6, [*CLASSES, "ring"])
    assert len(set(checkpoint["class_ids"])) == 4
    assert list(scores(tmp_path / "run")) == [str(first), str(second), "scored"]


@pytest.mark.parametrize("flag", ["--config-file", "--epochs", "--train-images", "--num-gpus"])
def test_another_flag_with_two_values_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        train_main([flag, "1", flag, "2"])
    assert f"{flag} is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "pairs", "cause"),
    [
        ([], ["SEED", 1, "SEED", 2], "SEED is set twice"),
        ([], ["DATASETS.TRAIN", "('a',)"], "DATASETS.TRAIN is set twice"),
        ([], ["SOLVER.MAX_ITER", None], "SOLVER.MAX_ITER is 'None'"),
        (["--eval-only", "--epochs", 2], ["MODEL.WEIGHTS", STORED], "--epochs would have no"),
        (["--eval-only"], ["MODEL.WEIGHTS", STORED, "INPUT.MAX_SIZE_TRAIN", 9], "training alone"),
        (["--eval-only"], ["MODEL.WEIGHTS", STORED, "TEST.AUG.FLIP", False], "switched off"),
    ],
)
def test_what_a_run_would_ignore_is_refused(coco, tmp_path, capsys, flags, pairs, cause):
    assert cause in refusal(capsys, tiny_args(tmp_path / "run", coco.save(), *pairs, flags=flags))


def test_the_training_command_can_be_repeated_with_eval_only(finished_run, tmp_path):
    folder, data = finished_run
    pairs = ("SOLVER.CHECKPOINT_PERIOD", 2, "MODEL.WEIGHTS", folder / "model_final.pth")
    train_main(tiny_args(tmp_path, data, *pairs, flags=["--eval-only"]))
    assert scores(tmp_path)["bbox"] == scores(folder)["bbox"]


THRESHOLD = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"


def test_a_threshold_that_is_set_as_a_key_takes_effect(coco, tmp_path):
    found = []
    for name, more in (("key", ["--set", THRESHOLD, "0.1"]), ("flag", ["--threshold", "0.1"])):
        main(["predict", str(STORED), str(coco.image(1)), "--output", str(tmp_path / name), *more])
        found.append(json.loads((tmp_path / name / "predictions.json").read_text()))
    assert found[0] == found[1]
    assert min(row["score"] for row in found[0]) < 0.5


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--set", THRESHOLD, 0.1, "--threshold", 0.2], "one setting"),
        (["--set", THRESHOLD, 30], "from 0 to 1"),
        (["--set", "MODEL.RETINANET.SCORE_THRESH_TEST", 0.1], "not in this model"),
        (["--set", "MODEL.ROI_KEYPOINT_HEAD.POOLER_RESOLUTION", 7], "not in this model"),
        (["--set", "TEST.AUG.ENABLED", True], "--eval-only"),
        (["--set", "MODEL.WEIGHTS", "other.pth"], "no effect"),
        (["--set", "OUTPUT_DIR", "elsewhere"], "no effect"),
        (["--set", "INPUT.MIN_SIZE_TRAIN", "(640,)"], "training alone"),
        (["--set", "MODEL.RPN.POST_NMS_TOPK_TRAIN", 5], "training alone"),
        (["--set", "MODEL.DEVICE", "cuda", "--device", "cpu"], "set twice"),
        (["--set", "INPUT.MIN_SIZE_TEST", 64, "--set", "INPUT.MIN_SIZE_TEST", 96], "set twice"),
    ],
)
def test_what_predict_would_ignore_is_refused(coco, tmp_path, capsys, more, cause):
    args = ["predict", STORED, coco.image(1), "--output", tmp_path / "out", *more]
    assert cause in refusal(capsys, args, main)


def test_settings_from_python_are_checked_too(tmp_path):
    with pytest.raises(InputError, match="must be a value like"):
        Predictor.from_checkpoint(STORED, settings={"INPUT.MIN_SIZE_TEST": "large"})
    with pytest.raises(InputError, match="not in this model"):
        retinanet = checkpoint_of("retinanet_acfpn_R50", tmp_path)
        Predictor.from_checkpoint(retinanet, settings={THRESHOLD: 0.3})


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"INPUT.MIN_SIZE_TEST": 3000}, (3000, 4500)),
        ({"INPUT.MIN_SIZE_TEST": 3000, "INPUT.MAX_SIZE_TEST": 1500}, (1000, 1500)),
        ({"INPUT.MAX_SIZE_TEST": 48}, (32, 48)),
        ({"INPUT.MIN_SIZE_TEST": 0}, (64, 96)),
    ],
)
def test_a_short_side_is_not_undone_by_an_inherited_limit(coco, settings, size):
    predictor = Predictor.from_checkpoint(STORED, settings=settings)
    assert predictor.prepare(Image.open(coco.image(1)))["image"].shape[1:] == size


def test_a_runs_sizes_take_effect_too(coco, tmp_path):
    file = own_file(tmp_path, "INPUT: {MIN_SIZE_TRAIN: [1000, 1600]}")
    data = {"DATASETS.TRAIN": [str(coco.save())], "OUTPUT_DIR": tmp_path}
    sizes = resolve(Request(file, {**data, "INPUT.MIN_SIZE_TEST": "2400"})).cfg.INPUT
    assert (sizes.MAX_SIZE_TRAIN, sizes.MAX_SIZE_TEST) == (2666, 3999)


@given(*[st.integers(1, 5000)] * 4)
def test_the_test_size_is_detectron2s(height, width, short, long):
    expected = transforms.ResizeShortestEdge.get_output_shape(height, width, short, long)
    actual = size_within(
        torch.tensor([height, width]), *torch.tensor([short, long]).double()
    ).tolist()
    assert actual == [max(side, 1) for side in expected]
