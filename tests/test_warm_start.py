"""Fine-tuning from a trained FPN, and the experiments that measure the context's use."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from acfpn_cli import train_main
from acfpn_d2.training.run import run
from benchmarks import compare, context_report, far_cue, warm_start

from .support import TINY, CocoFile, detections, load, narrowed, tiny_args

FPN = ["MODEL.BACKBONE.NAME", "build_resnet_fpn_backbone", "MODEL.RESNETS.RES5_DILATION", 1]


@pytest.fixture(scope="module")
def fpn_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("fpn")
    data = CocoFile(root / "set").save()
    train_main(tiny_args(root / "run", data, *FPN))
    return root / "run", data


def test_before_any_step_the_undilated_model_detects_what_its_fpn_does(fpn_run, monkeypatch):
    found = []

    def run_and_note(request):
        scores, folder = run(request), Path(request.typed["OUTPUT_DIR"])
        found.append(sorted(row["score"] for row in detections(folder)))
        return scores

    monkeypatch.setattr(warm_start, "run", run_and_note)
    warm_start.main([str(fpn_run[0])])
    fpn, undilated, dilated = found
    assert len(fpn) > 0
    assert undilated == pytest.approx(fpn, abs=1e-4)
    assert dilated != pytest.approx(fpn, abs=1e-4)


def test_a_zoo_checkpoint_takes_new_classes_and_a_resumed_ramp_goes_on(fpn_run, coco, tmp_path):
    arrays = {k: x.numpy() for k, x in load(fpn_run[0] / "model_final.pth")["model"].items()}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "a zoo"}))
    (tmp_path / "tuning.yaml").write_text(narrowed("finetune/mask_rcnn.yaml").dump())
    coco.categories.append({"id": 4, "name": "another"})
    pairs = ["MODEL.WEIGHTS", tmp_path / "zoo.pkl", "MODEL.RESNETS.STRIDE_IN_1X1", False]
    pairs += ["SOLVER.WARMUP_ITERS", 4, "SOLVER.MAX_ITER", 2, "SOLVER.STEPS", [1]]
    flags = ["--config-file", tmp_path / "tuning.yaml"]
    train_main(tiny_args(tmp_path / "run", coco.save(), *pairs, flags=flags))
    state = load(tmp_path / "run/model_final.pth")["model"]
    assert state["backbone.context_gain"] == 0.5
    assert len(state["roi_heads.box_predictor.cls_score.bias"]) == 5
    key = "backbone.fpn_output2.weight"
    torch.testing.assert_close(state[key], torch.tensor(arrays[key]), atol=0.01, rtol=0)

    pairs = [
        "OUTPUT_DIR",
        str(tmp_path / "run"),
        "SOLVER.MAX_ITER",
        "3",
        "SOLVER.WARMUP_ITERS",
        "4",
    ]
    train_main(["--resume", *pairs])
    assert load(tmp_path / "run/model_final.pth")["model"]["backbone.context_gain"] == 0.75


def test_the_comparison_reports_its_runs_and_does_not_repeat_them(fpn_run, tmp_path, capsys):
    data = str(fpn_run[1])
    args = ["--output", str(tmp_path), "--configs", str(TINY), "--seeds", "1", "--"]
    args += ["--train-data", data, "--val-data", data]
    compare.main(args)
    score = json.loads((tmp_path / "tiny-0/inference/scores.json").read_text())["bbox"]["AP"]
    assert f"({score:.1f})" in capsys.readouterr().out
    compare.main(args)
    assert "Training" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="another recipe"):
        compare.main([*args, "SOLVER.MAX_ITER", "5"])

    context_report.main([data, str(tmp_path / "tiny-0/model_final.pth")])
    report = capsys.readouterr().out
    assert "branch over lateral" in report
    assert f"{score:.3f}" in next(line for line in report.splitlines() if line.startswith("box AP"))


@pytest.mark.parametrize("task", far_cue.WIDTHS)
def test_only_the_far_cue_tells_the_class(task):
    strips = [far_cue.strip(task, label, torch.Generator().manual_seed(3)) for label in (0, 1)]
    left, _, right, _ = strips[0]["instances"].gt_boxes.tensor[0]
    columns = (strips[0]["image"] != strips[1]["image"]).any(dim=0).any(dim=0).nonzero()
    assert len(columns) > 0
    assert ((columns < left - 300) | (columns > right + 300)).all()


def test_an_untrained_model_fails_the_far_cue_benchmark(tmp_path, capsys):
    flags = ["--steps", "2", "--test-images", "2", "--warm-start", "--picture", tmp_path / "f.png"]
    assert far_cue.main(list(map(str, flags))) == 1
    assert "AC-FPN" in capsys.readouterr().out.splitlines()[-1]
    assert (tmp_path / "f.png").exists()
