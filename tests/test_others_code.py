"""Other people's heads, backbones and trainers."""

import json
import subprocess
import sys

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from PIL import Image

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor
from acfpn_d2.data import Mapper, read_image

from .support import CLASSES, ROOT, TINY, config_for, detections, refusal, scores, tiny_args
from .test_predict import assert_same

OWN_BACKBONE = """
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

from acfpn_d2 import ACFPN

print("imported")


def add_steps_config(cfg):
    cfg.STEPS = CfgNode({"WIDTH": 4})


class Steps(Backbone):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.convs = nn.ModuleList(nn.Conv2d(3, width, 2**n, 2**n) for n in range(2, 6))

    def forward(self, x):
        return {f"s{n}": conv(x).view(len(x), self.width, -1, x.shape[3] // 2**n)
                for n, conv in enumerate(self.convs, 2)}

    def output_shape(self):
        return {f"s{n}": ShapeSpec(channels=self.width, stride=2**n) for n in range(2, 6)}


@BACKBONE_REGISTRY.register()
def build_steps(cfg, _):
    return ACFPN(Steps(cfg.STEPS.WIDTH), out_channels=32)
"""


def acfpn(*args, cwd):
    """In a process of its own, which has imported nothing yet."""
    code = f"import sys; sys.path[0] = {str(ROOT)!r}; import acfpn_cli; acfpn_cli.main()"
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_ones_own_backbone_reopens_with_its_keys_and_only_on_the_users_word(coco, tmp_path):
    (tmp_path / "steps.py").write_text(OWN_BACKBONE)
    pairs = ("MODEL.BACKBONE.NAME", "build_steps", "STEPS.WIDTH", 8)
    flags = ["--import", "steps", "--num-gpus", 2]
    trained = acfpn("train", *tiny_args("run", coco.save(), *pairs, flags=flags), cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr

    args = ["predict", "run/model_final.pth", coco.image(1), "--threshold", 0, "--output", "out"]
    refused = acfpn(*args, cwd=tmp_path)
    assert "--import" in refused.stderr and "imported" not in refused.stdout
    assert acfpn(*args, "--import", tmp_path / "steps.py", cwd=tmp_path).returncode == 0
    rows = json.loads((tmp_path / "out/predictions.json").read_text())
    expected = [row["score"] for row in detections(tmp_path / "run")[:10]]
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_pointrend_trains_resumes_and_predicts(coco, tmp_path, capsys):
    pytest.importorskip("detectron2.projects.point_rend")
    head = "{NAME: PointRendMaskHead, POINT_HEAD_ON: True, FC_DIM: 16, POOLER_TYPE: ''}"
    points = "{FC_DIM: 8, SUBDIVISION_STEPS: 3}"
    text = f"_BASE_: {TINY}\nMODEL: {{ROI_MASK_HEAD: {head}, POINT_HEAD: {points}}}\n"
    (file := tmp_path / "points.yaml").write_text(text + "INPUT: {MASK_FORMAT: bitmask}")
    flags = ["--config-file", file, "--import", "detectron2.projects.point_rend"]
    train_main(tiny_args(folder := tmp_path / "run", coco.save(), flags=flags))
    train_main(["--resume", "OUTPUT_DIR", str(folder), "SOLVER.MAX_ITER", "5"])

    checkpoint, key = folder / "model_final.pth", "MODEL.POINT_HEAD.SUBDIVISION_STEPS"
    predictor = Predictor.from_checkpoint(checkpoint)
    assert predictor(coco.image(1)).scores.tolist() == [r["score"] for r in detections(folder)[:10]]
    finer = Predictor.from_checkpoint(checkpoint, settings={key: 4})
    assert finer.detect(finer.prepare(Image.open(coco.image(1)))).masks.shape == (10, 112, 112)
    args = ["export", checkpoint, "--output", tmp_path / "model.onnx"]
    assert "PointRendMaskHead can't be exported" in refusal(capsys, args, main)


def test_a_module_that_is_not_there_is_named(capsys):
    assert "no module absent" in refusal(capsys, ["--import", "absent.heads"])


@pytest.mark.parametrize("backbone", ["build_resnet_acfpn_backbone", "build_resnet_fpn_backbone"])
def test_a_checkpoint_of_the_stock_trainer_opens_given_its_config(backbone, coco, tmp_path):
    neck = ("MODEL.BACKBONE.NAME", backbone, "MODEL.RESNETS.RES5_DILATION", 1)
    cfg = config_for(coco.save(), tmp_path, *neck, "DATASETS.TEST", ())
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    (file := tmp_path / "config.yaml").write_text(cfg.dump())
    cfg.MODEL.WEIGHTS = checkpoint = str(tmp_path / "model_final.pth")
    expected = DefaultPredictor(cfg)(read_image(str(coco.image(1))))["instances"]

    with pytest.raises(InputError, match="--config-file"):
        Predictor.from_checkpoint(checkpoint)
    for config in (cfg, file, TINY if "acfpn" in backbone else file):
        predictor = Predictor.from_checkpoint(checkpoint, config=config, device="cpu")
        assert_same(predictor(coco.image(1)), expected)
        assert predictor.class_names == (["0", "1", "2"] if config == TINY else CLASSES)
    flags = ["--config-file", str(file), "--threshold", "0", "--output", str(tmp_path / "out")]
    main(["predict", checkpoint, str(coco.image(1)), *flags])
    rows = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [row["score"] for row in rows] == pytest.approx(expected.scores.tolist())

    train_main(["--eval-only", "--config-file", str(file), "--val-data", str(coco.save())])
    assert scores(tmp_path)["scored"]["weights"] == checkpoint


def test_a_config_without_our_keys_serves_a_stock_model(coco, tmp_path):
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.RESNETS.RES2_OUT_CHANNELS", 8])
    cfg.MODEL.DEVICE, cfg.MODEL.ROI_HEADS.NUM_CLASSES = "cpu", 2
    torch.save({"model": build_model(cfg).state_dict()}, tmp_path / "c4.pth")
    assert Predictor.from_checkpoint(tmp_path / "c4.pth", config=cfg).class_names == ["0", "1"]


def test_panoptic_fpn_learns_on_the_backbone_and_gives_its_objects(coco, tmp_path):
    stuff = ("MODEL.SEM_SEG_HEAD.NUM_CLASSES", 2, "MODEL.SEM_SEG_HEAD.CONVS_DIM", 32)
    cfg = config_for(coco.save(), tmp_path, "MODEL.META_ARCHITECTURE", "PanopticFPN", *stuff)
    sample = Mapper(cfg, is_train=True)(DatasetCatalog.get("tests_train")[0])
    sample["sem_seg"] = (sample["image"][0] > 100).long()
    model = build_model(cfg)
    with EventStorage():
        model([sample])["loss_sem_seg"].backward()
    assert model.backbone.cem.fuse.weight.grad.any()

    torch.save({"model": model.state_dict()}, file := tmp_path / "panoptic.pth")
    cfg.MODEL.WEIGHTS = str(file)
    expected = DefaultPredictor(cfg)(read_image(str(coco.image(1))))["instances"]
    assert_same(Predictor.from_checkpoint(file, config=cfg, device="cpu")(coco.image(1)), expected)
