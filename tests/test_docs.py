import os
import re
import shutil

import pytest
import torch
from detectron2.modeling import build_model

from acfpn_cli import main
from acfpn_d2 import ACFPN, Predictor, get_config
from acfpn_d2.config import Draft, default_config, flatten
from acfpn_d2.modeling.methods import METHODS

from .support import ROOT, checkpoint_of, config_for, tiny_config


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


def test_the_examples_on_extending_run(coco, tmp_path, monkeypatch):
    monkeypatch.setattr("acfpn_d2.get_config", lambda name: get_config(name) and tiny_config())
    exec("".join(examples("docs/extending.md")), names := {})
    assert isinstance(names["panoptic"].backbone, ACFPN)
    names["MyTrainer"](config_for(coco.save(), tmp_path)).train()
    assert names["losses"][-1][1] == 3

    pytest.importorskip("detectron2.projects.point_rend")
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    (file := tmp_path / "points.yaml").write_text(text.replace("configs/", f"{ROOT}/configs/"))
    draft = Draft(file, ["detectron2.projects.point_rend"])
    draft.put_typed({"MODEL.DEVICE": "cpu"})
    assert type(build_model(draft.cfg).roi_heads.mask_head).__name__ == "PointRendMaskHead"


@pytest.fixture
def trained(coco, monkeypatch):
    """The working folder that the pages on prediction assume."""
    for run in ("output", "output/mine"):
        shutil.copytree(ROOT / "tests/stored/format_1", coco.folder / run)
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
                anchors = [re.sub("['.]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page, anchor)


def test_every_model_setting_is_documented():
    page = (ROOT / "docs/model.md").read_text()
    keys = [key for key in flatten(default_config()) if key.startswith("MODEL.ACFPN.")]
    assert [key for key in keys if f"`{key.removeprefix('MODEL.ACFPN.')}`" not in page] == []


def test_every_method_is_documented():
    page = (ROOT / "docs/performance.md").read_text()
    assert [method for method in METHODS if f"| `{method}` |" not in page] == []
