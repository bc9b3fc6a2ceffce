"""What keeps the gates alive, and weights from before each of those settings."""

import pytest
import torch
import yaml
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model

from acfpn_cli import train_main
from acfpn_d2 import AttentionGuidedModule, InputError, Predictor
from acfpn_d2.config import assign
from acfpn_d2.modeling.settings import BEYOND_THE_PAPER, decode_settings, encode_settings
from acfpn_d2.training import Request, resolve
from acfpn_d2.training.optimizer import build_optimizer
from benchmarks import gates, look_alikes

from .support import checkpoint_of, load, narrowed, tiny_args, tiny_config

PAPERS = {**BEYOND_THE_PAPER, "MODEL.ACFPN.CEM.DILATIONS": [3, 6, 12, 18, 24]}


def without_the_newer_keys(file):
    """As release 0.4 saved it."""
    content = load(file)
    config = yaml.safe_load(content["config"])
    del config["MODEL"]["ACFPN"]["AM"]["AFFINITY"], config["MODEL"]["ACFPN"]["AM"]["STRENGTH"]
    del config["SOLVER"]["GATE_MULTIPLIER"]
    settings = decode_settings(content["model"]["backbone.settings"])
    older = {key: value for key, value in settings.items() if key not in BEYOND_THE_PAPER}
    content["model"]["backbone.settings"] = encode_settings(older)
    torch.save({**content, "config": yaml.dump(config)}, file)
    return str(file)


def test_the_papers_values_start_silent_and_learn():
    am, context, c5 = AttentionGuidedModule(8, 4), torch.randn(1, 8, 3, 3), torch.randn(1, 4, 3, 3)
    out = am(context, c5)
    assert torch.equal(out, context)
    out.square().sum().backward()
    assert am.value.weight.grad.any()


def test_cosine_gates_ignore_the_mean_key_and_the_scale_and_are_flat_on_a_blank_map():
    gate, x = AttentionGuidedModule(64, 4, affinity="cosine").cxam, torch.randn(2, 64, 5, 7) + 1
    before = gate(x)
    assert before.std() > 0.02
    with torch.no_grad():
        gate.key.bias += 50
        gate.query.weight *= 100
    torch.testing.assert_close(gate(x), before, atol=1e-3, rtol=0)
    torch.testing.assert_close(gate(0 * x + 0.3), torch.full_like(before, 0.5), atol=0.01, rtol=0)


@pytest.mark.parametrize("backbone", [1.0, 0.3])
def test_only_the_gates_have_their_rate(backbone):
    cfg = narrowed("mask_rcnn_acfpn_R50.yaml")
    assign(cfg, {"SOLVER.BACKBONE_MULTIPLIER": backbone, "SOLVER.GATE_MULTIPLIER": 0.01})
    groups = build_optimizer(cfg, model := build_model(cfg)).param_groups
    rates = {one: group["lr"] / cfg.SOLVER.BASE_LR for group in groups for one in group["params"]}
    for name, one in model.named_parameters():
        is_gate = ".cxam." in name or ".cnam." in name
        assert rates[one] == pytest.approx(0.01 if is_gate else backbone if "bottom" in name else 1)


def test_older_weights_keep_the_papers_context(coco, tmp_path):
    name = "finetune/mask_rcnn_small"
    file = without_the_newer_keys(checkpoint_of(name, tmp_path, PAPERS))
    assert Predictor.from_checkpoint(file).model.backbone.am.cxam.affinity == "product"
    typed = {
        "MODEL.WEIGHTS": file,
        "DATASETS.TRAIN": [str(coco.save())],
        "OUTPUT_DIR": tmp_path / "b",
    }
    context = resolve(Request(name, typed)).cfg.MODEL.ACFPN
    assert (context.AM.AFFINITY, context.AM.STRENGTH, len(context.CEM.DILATIONS)) == (
        "product",
        1,
        5,
    )

    cfg = narrowed(f"{name}.yaml")
    assign(cfg, {**PAPERS, "MODEL.ACFPN.AM.AFFINITY": "cosine"})
    with pytest.raises(InputError, match="AFFINITY is cosine"):
        DetectionCheckpointer(build_model(cfg)).load(file)


def test_an_older_run_resumes_with_its_own_rate_for_the_gates(coco, tmp_path):
    run, file = tmp_path / "run", coco.save()
    assert tiny_config().SOLVER.GATE_MULTIPLIER == 0.01
    train_main(tiny_args(run, file, "SOLVER.GATE_MULTIPLIER", 1.0, "SOLVER.MAX_ITER", 1))
    without_the_newer_keys(run / "model_final.pth")
    train_main(tiny_args(run, file, "SOLVER.MAX_ITER", 2, flags=["--resume"]))
    content = load(run / "model_final.pth")
    assert content["iteration"] == 1
    assert yaml.safe_load(content["config"])["SOLVER"]["GATE_MULTIPLIER"] == 1


def test_look_alikes_are_never_neighbours_and_give_the_class():
    image, labels = look_alikes.strip(torch.Generator().manual_seed(0))
    tiles = torch.stack(image.chunk(16, dim=2)).flatten(1)
    same = (tiles[:, None] == tiles).all(dim=2)
    assert torch.equal((same.sum(dim=1) > 1).long(), labels)
    assert labels.sum() == 8 and not same.diagonal(1).any()


def test_the_benchmarks_of_the_gates_run(coco, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(look_alikes, "TEST_STRIPS", 2)
    monkeypatch.setattr(gates, "PERIOD", 1)
    look_alikes.main(["--steps", "1"])
    gates.main(["--random-value", *tiny_args(tmp_path / "run", coco.save(), "SOLVER.MAX_ITER", 1)])
    out = capsys.readouterr().out
    assert "CEM alone: " in out and "CnAM up to step 1: 0." in out
    assert load(tmp_path / "run/model_final.pth")["model"]["backbone.am.value.weight"].std() > 0.05
