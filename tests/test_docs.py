import re
import shutil

from acfpn_d2.config import default_config, flatten

from .support import ROOT, TINY


def test_the_python_examples_run(coco, monkeypatch):
    """As written, but on the tests' small model, and without the download."""
    coco.save("train.json"), coco.save("val.json")
    shutil.copy(coco.image(1), coco.folder / "photo.jpg")
    monkeypatch.chdir(coco.folder)
    page = (ROOT / "docs/python.md").read_text()
    for old, new in (
        ("configs/mask_rcnn_acfpn_R50.yaml", str(TINY)),
        ("hf://timm/resnet50.tv_in1k", ""),
        ("3000, (2000,), 300", "3, (2,), 1"),
    ):
        assert old in page
        page = page.replace(old, new)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert list(names["results"]) == ["bbox", "segm"]
    assert names["instances"].has("pred_masks")
    assert names["context"].shape == (1, 256, 25, 42)
    assert list(names["levels"]) == list(names["backbone"].output_shape())


def test_every_model_setting_is_documented():
    page = (ROOT / "docs/model.md").read_text()
    keys = [key for key in flatten(default_config()) if key.startswith("MODEL.ACFPN.")]
    assert [key for key in keys if f"`{key.removeprefix('MODEL.ACFPN.')}`" not in page] == []
