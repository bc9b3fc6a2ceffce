import os
import re
import shutil

import pytest
import torch

from acfpn_cli import main
from acfpn_d2 import Predictor, get_config
from acfpn_d2.config import default_config, flatten

from .support import ROOT, checkpoint_of, tiny_config


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_python_examples_run(coco, monkeypatch):
    """As written, but on the tests' small model, and without the download."""
    coco.save("train.json"), coco.save("val.json")
    shutil.copy(coco.image(1), coco.folder / "photo.jpg")
    monkeypatch.chdir(coco.folder)
    monkeypatch.setattr("acfpn_d2.get_config", lambda name: get_config(name) and tiny_config())
    code = "".join(examples("docs/python.md"))
    for old, new in (("hf://timm/resnet50.tv_in1k", ""), ("3000, (2000,), 300", "3, (2,), 1")):
        assert old in code
        code = code.replace(old, new)
    exec(code, names := {})
    assert list(names["results"]) == ["bbox", "segm"]
    assert names["context"].shape == (1, 256, 25, 42)
    assert list(names["levels"]) == list(names["backbone"].output_shape())


@pytest.fixture
def trained(coco, monkeypatch):
    """The working folder that the pages on prediction assume."""
    shutil.copytree(ROOT / "tests/stored/format_1", coco.folder / "output/mine")
    shutil.copy(coco.image(1), coco.folder / "photo.jpg")
    monkeypatch.chdir(coco.folder)


@pytest.mark.parametrize("page", ["README.md", "docs/predict.md"])
def test_the_prediction_examples_run(trained, page):
    exec("".join(examples(page)).replace("threshold=0.5", "threshold=0.1"), names := {})
    assert len(names["instances"]) > 0


def test_the_onnx_example_gives_the_predictors_masks(trained):
    os.remove(checkpoint := "output/mine/model_final.pth")  # its masks are empty
    checkpoint_of("mask_rcnn_acfpn_R50", "output/mine")
    main(["export", checkpoint, "--output", "model.onnx", "--threshold", "0"])
    example, backbone_example = examples("docs/export.md")
    assert not re.search("torch|acfpn|detectron2", example)
    masks = []
    exec(example, names := {"print": lambda *_: masks.append(names["mask"])})
    expected = Predictor.from_checkpoint(checkpoint, threshold=0)("photo.jpg").pred_masks.numpy()
    assert (masks != expected).sum() < 0.03 * expected.sum()
    exec(backbone_example, names)
    assert list(names["program"].module()(torch.zeros(1, 3, 96, 96))) == list(
        names["backbone"].output_shape()
    )


def test_the_pages_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [heading.replace(" ", "-") for heading in headings], (page, anchor)


def test_every_model_setting_is_documented():
    page = (ROOT / "docs/model.md").read_text()
    keys = [key for key in flatten(default_config()) if key.startswith("MODEL.ACFPN.")]
    assert [key for key in keys if f"`{key.removeprefix('MODEL.ACFPN.')}`" not in page] == []
