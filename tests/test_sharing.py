"""A checkpoint to share: small, without its owner's paths, with a card, and ready for the hub."""

import huggingface_hub
import pytest
import torch
import yaml

from acfpn_cli import main, train_main
from acfpn_d2 import Predictor
from acfpn_d2.export import share_checkpoint

from .support import CLASSES, checkpoint_of, load, refusal, scores


def test_the_copy_is_small_private_and_as_good(finished_run, tmp_path):
    run, data = finished_run
    final, shared = run / "model_final.pth", tmp_path / "hub/model.pth"
    main(["export", str(final), "--output", str(shared)])
    card = shared.with_name("README.md").read_text()
    assert run.parent.name.encode() in final.read_bytes()
    assert run.parent.name.encode() not in shared.read_bytes() + card.encode()
    assert "trainer" not in load(shared) and shared.stat().st_size < 0.35 * final.stat().st_size
    torch.testing.assert_close(
        *(Predictor.from_checkpoint(x).model.state_dict() for x in (shared, final)),
        rtol=1e-3,
        atol=1e-7,
    )
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "image-segmentation"
    assert f"| **all** | {scores(run)['bbox']['AP']:.1f} |" in card
    assert all(f"| {name} |" in card for name in CLASSES)

    pairs = ["MODEL.WEIGHTS", shared, "OUTPUT_DIR", tmp_path / "again", "DATASETS.VAL_SPLIT", 0]
    train_main(["--train-data", str(data), *map(str, pairs)])
    assert load(tmp_path / "again/model_final.pth")["iteration"] == load(final)["iteration"]


def test_the_folder_loads_from_the_hub(finished_run, tmp_path, monkeypatch):
    share_checkpoint(
        finished_run[0] / "model_final.pth", tmp_path / "me/mine/model.pth", threshold=0.3
    )

    def download(repository, name):
        if not (file := tmp_path / repository / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        return str(file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    predictor = Predictor.from_checkpoint("hf://me/mine", threshold="best")
    assert (predictor.class_names, predictor.threshold) == (CLASSES, 0.3)


def test_names_stay_text_and_nothing_is_replaced(tmp_path, capsys):
    checkpoint = checkpoint_of("faster_rcnn_acfpn_R50", tmp_path)
    content = load(checkpoint)
    content["config"] = content["config"].replace("- kite", "- a|<b>")
    tiny = next(name for name, x in content["model"].items() if x.ndim == 4)
    content["model"][tiny] *= 1e-7
    torch.save(content | {"class_names": [*CLASSES[:2], "a|<b>"]}, checkpoint)
    (tmp_path / "README.md").write_text("Mine")
    shared, card = share_checkpoint(checkpoint, tmp_path / "small.pth")
    assert (tmp_path / "README.md").read_text() == "Mine" and card.name == "small.md"
    assert r"| a\|\<b\> |" in card.read_text() and "holds no scores" in card.read_text()
    assert torch.equal(load(shared)["model"][tiny], content["model"][tiny])
    assert "exists" in refusal(capsys, ["export", checkpoint, "--output", shared], main)


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("m.engine", [], "must end in .onnx"),
        ("m.pth", ["--int8", "photos"], "--int8 has no effect"),
        ("m.xml", ["--tensorrt"], "TensorRT reads .onnx"),
        ("m.onnx", ["--max-ap-loss", 0], "needs --int8"),
        ("m.onnx", ["--int8", "."], "no images"),
    ],
)
def test_what_makes_no_sense_is_refused(
    output, flags, message, finished_run, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    args = ["export", finished_run[0] / "model_final.pth", "--output", output, *flags]
    assert message in refusal(capsys, args, main)
    assert list(tmp_path.iterdir()) == []
