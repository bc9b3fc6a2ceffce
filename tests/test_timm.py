"""timm's networks under the pyramid. Its own small test networks stand in for the real ones."""

import socket
import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from detectron2.modeling import build_backbone
from PIL import Image
from safetensors.torch import save_file

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor
from acfpn_d2.checkpoint import load_for_training
from acfpn_d2.checkpoint.timm_weights import starting_weights
from acfpn_d2.config import Draft
from acfpn_d2.modeling.timm_network import STRIDES, TimmNetwork

from .support import checkpoint_of, load, narrowed, refusal

NETWORKS = ["test_convnext", "test_resnet", "test_efficientnet", "test_vit"]
LARGER = ["swin_tiny_patch4_window7_224", "vit_small_patch14_dinov2"]


def draft_for(name, weights):
    draft = Draft("finetune/mask_rcnn_timm")
    draft.put_typed({"MODEL.TIMM.NAME": name, "MODEL.WEIGHTS": str(weights)})
    return draft


def saved(name, folder):
    classifier = timm.create_model(name).eval()
    save_file(classifier.state_dict(), file := folder / "model.safetensors")
    return classifier, file


@pytest.mark.parametrize("name", NETWORKS + LARGER)
def test_each_kind_of_network_gives_four_stages_and_all_that_is_not_frozen_learns(name):
    network = TimmNetwork(name, list(STRIDES), freeze_at=2)
    before = {key: x.clone() for key, x in network.state_dict().items()}
    maps = network(torch.randn(2, 3, 96, 160))
    for stage, shape in network.output_shape().items():
        assert maps[stage].shape == (2, shape.channels, 96 // shape.stride, 160 // shape.stride)
    assert maps["res5"].requires_grad and not maps["res2"].requires_grad
    sum(x.pow(3).sum() for x in maps.values()).backward()
    assert all((p.grad is not None) == p.requires_grad for p in network.parameters())
    torch.testing.assert_close(network.state_dict(), before)  # batch norm's statistics too


@pytest.mark.parametrize("by_name", [False, True])
def test_the_weights_and_the_pixel_format_are_timms(tmp_path, monkeypatch, by_name):
    classifier, file = saved("test_convnext", tmp_path)
    hub = "timm.models._builder.load_state_dict_from_hf"
    monkeypatch.setattr(hub, lambda *_, **__: classifier.state_dict())
    weights = starting_weights(draft_for("test_convnext", "timm://" if by_name else file))
    assert weights.settings["INPUT.FORMAT"] == "RGB"
    assert weights.settings["MODEL.PIXEL_STD"] == [127.5] * 3

    model = torch.nn.Module()
    model.backbone = build_backbone(narrowed("finetune/mask_rcnn_timm.yaml"))
    load_for_training(model, weights)
    images = torch.randn(1, 3, 64, 96)
    expected = classifier.forward_features(images).permute(0, 2, 3, 1)
    actual = model.backbone.bottom_up(images)["res5"].permute(0, 2, 3, 1)
    torch.testing.assert_close(
        actual, F.layer_norm(expected, expected.shape[-1:]), atol=1e-4, rtol=0
    )


def test_wrong_names_and_files_and_a_missing_timm_are_named(tmp_path, monkeypatch):
    _, file = saved("test_resnet", tmp_path)
    for name, weights, cause in (
        ("convnext_tinny", "timm://", "Did you mean convnext_tiny"),
        ("test_convnext.nothing", "timm://", "test_convnext.nothing"),
        ("hf-hub:timm/resnet18", "timm://", "which timm lacks"),
        ("test_convnext", file, "can't be loaded into timm's test_convnext"),
        ("test_convnext", "timm://test_convnext", "must be just timm://"),
    ):
        with pytest.raises(InputError, match=cause):
            starting_weights(draft_for(name, weights))
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        TimmNetwork("test_convnext", ["res5"])


def test_a_run_opens_offline_and_only_with_its_own_network(coco, tmp_path, monkeypatch, capsys):
    def offline(*_):
        pytest.fail("it went online")

    monkeypatch.setattr(socket.socket, "connect", offline)
    _, file = saved("test_efficientnet", tmp_path)
    (config := tmp_path / "own.yaml").write_text(narrowed("finetune/mask_rcnn_timm.yaml").dump())
    pairs = ["MODEL.TIMM.NAME", "test_efficientnet", "MODEL.WEIGHTS", file]
    args = ["--config-file", config, "--train-data", coco.save(), *pairs, "OUTPUT_DIR", tmp_path]
    train_main(list(map(str, args)))
    file.unlink()
    train_main(["--resume", "OUTPUT_DIR", str(tmp_path), "SOLVER.MAX_ITER", "5"])
    final = tmp_path / "model_final.pth"
    assert load(final)["iteration"] == 4
    assert len(Predictor.from_checkpoint(final, threshold=0)(coco.image(1))) > 0
    other = ["predict", final, coco.image(1), "--output", tmp_path / "out"]
    assert "contradicts" in refusal(capsys, [*other, "--set", "MODEL.TIMM.NAME", "test_vit"], main)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
def test_the_exported_file_equals_the_predictor(coco, tmp_path, name):
    settings = {"MODEL.TIMM.NAME": name, "MODEL.ACFPN.CEM.DILATIONS": [1]}
    checkpoint = checkpoint_of("finetune/mask_rcnn_timm", tmp_path, settings)
    main(["export", str(checkpoint), "--output", str(tmp_path / "m.onnx"), "--threshold", "0"])
    image = np.array(Image.open(coco.image(2)).resize((100, 230)))
    _, scores, _, _ = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": image})
    expected = Predictor.from_checkpoint(checkpoint, threshold=0, device="cpu")(image)
    assert len(expected) > 0
    np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
