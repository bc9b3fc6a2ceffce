import json
import os
import pickle
import re
import socket

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from detectron2.modeling import build_model

from acfpn_d2 import InputError
from acfpn_d2.checkpoint import Weights, load_exactly, load_for_training, read_weights
from acfpn_d2.config import assign

from .support import ROOT, tiny_config

FPN = ("MODEL.BACKBONE.NAME", "build_resnet_fpn_backbone", "MODEL.RESNETS.RES5_DILATION", 1)


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval()
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer += 0.2 * torch.rand_like(buffer) - 0.1
    model.bn1.running_var[0] = 0  # a dead channel, where the norm's epsilon counts
    return model


def resnet18_detector(weights):
    cfg = tiny_config(file=ROOT / "configs/faster_rcnn_acfpn_R50.yaml")
    depth = ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]
    cfg.merge_from_list([*depth, "MODEL.RESNETS.RES5_DILATION", 1, "MODEL.DEVICE", "cpu"])
    assign(cfg, weights.settings)
    return build_model(cfg).eval()


def assert_same_features(detector, resnet, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    rgb = torch.rand(3, 64, 64)
    normalised = torchvision.transforms.functional.normalize(rgb, mean, std)
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(normalised[None])
    images = detector.preprocess_image([{"image": 255 * rgb.flip(0)}]).tensor
    assert (detector.backbone.bottom_up(images)["res5"] - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["plain.pth", "wrapped.pth.tar", "model.safetensors"])
def test_a_torchvision_resnet_gives_its_own_features(resnet, tmp_path, name):
    state, file = resnet.state_dict(), tmp_path / name
    if name == "model.safetensors":
        safetensors.torch.save_file(state, file)
    elif name == "plain.pth":
        torch.save(state, file, _use_new_zipfile_serialization=False)
    else:
        torch.save({"epoch": 9, "state_dict": {f"module.{k}": v for k, v in state.items()}}, file)
    weights = read_weights(str(file))
    detector = resnet18_detector(weights)
    load_for_training(detector, weights)
    assert_same_features(detector, resnet)


def test_a_bottleneck_resnet_brings_its_stride(tmp_path):
    resnet = torchvision.models.resnet50(width_per_group=8).eval()
    torch.save(resnet.state_dict(), tmp_path / "r50.pth")
    weights = read_weights(str(tmp_path / "r50.pth"))
    widths = ["MODEL.RESNETS.RES2_OUT_CHANNELS", 256, "MODEL.RESNETS.STEM_OUT_CHANNELS", 64]
    cfg = tiny_config(
        *widths, "MODEL.RESNETS.STRIDE_IN_1X1", True, "MODEL.RESNETS.RES5_DILATION", 1
    )
    assign(cfg, weights.settings)
    detector = build_model(cfg).eval()
    load_for_training(detector, weights)
    assert_same_features(detector, resnet)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe\x00",
        b"{ // settings\n}",
        b"[1, 2]",
        b"null",
        b'{"architecture": {"layers": 3}}',
        b'{"architecture": "microservices", "pretrained_cfg": true}',
        b'{"architecture": "vit_base", "pretrained_cfg": {"mean": [0.5, 0.5, 0.5]}}',
    ],
)
def test_another_programs_config_json_is_no_model_card(resnet, tmp_path, content):
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")
    alone = read_weights(str(tmp_path / "resnet.pth"))
    (tmp_path / "config.json").write_bytes(content)
    beside = read_weights(str(tmp_path / "resnet.pth"))
    assert beside.settings == alone.settings
    torch.testing.assert_close(beside.state, alone.state)


@pytest.fixture
def hub(resnet, tmp_path, monkeypatch):
    """A stand-in for the hub, with one repository."""
    safetensors.torch.save_file(resnet.state_dict(), tmp_path / "model.safetensors")

    def download(repository, filename):
        if repository != "timm/resnet18.test":
            raise OSError("404 Client Error")
        if not (tmp_path / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return tmp_path


def test_hub_weights_follow_their_model_card(hub, resnet):
    assert read_weights("hf://timm/resnet18.test").settings["MODEL.PIXEL_MEAN"][0] == 103.53
    statistics = {"mean": [0.5, 0.4, 0.3], "std": [0.5, 0.2, 0.3]}
    card = {"architecture": "resnet18", "pretrained_cfg": statistics}
    (hub / "config.json").write_text(json.dumps(card))
    weights = read_weights("hf://timm/resnet18.test")
    detector = resnet18_detector(weights)
    load_for_training(detector, weights)
    assert_same_features(detector, resnet, **statistics)

    (hub / "config.json").write_text(json.dumps({**card, "architecture": "resnetblur18"}))
    with pytest.raises(InputError, match="variant"):
        read_weights("hf://timm/resnet18.test")


def test_a_failed_download_gives_the_way_out(hub, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(hub))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(InputError, match=r"(?s)can't be downloaded: 404.*MODEL.WEIGHTS"):
        read_weights("hf://timm/absent")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"(?s)can't be downloaded.*hf://timm/resnet50"):
            read_weights(f"http://127.0.0.1:{unanswered.getsockname()[1]}/R-50.pkl")


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_zoo_format_loads(tmp_path, protocol):
    trained = build_model(tiny_config(*FPN))
    arrays = {name: tensor.numpy() for name, tensor in trained.state_dict().items()}
    content = {"model": arrays, "__author__": "Detectron2 Model Zoo"}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(content, protocol))
    weights = read_weights(str(tmp_path / "zoo.pkl"))

    same, acfpn = build_model(tiny_config(*FPN)), build_model(tiny_config())
    load_exactly(same, weights)
    torch.testing.assert_close(same.state_dict(), trained.state_dict())
    load_for_training(acfpn, weights)
    assert acfpn.backbone.context_gain == 0
    assert torch.equal(acfpn.backbone.fpn_lateral5.weight, trained.backbone.fpn_lateral5.weight)
    with pytest.raises(InputError, match=r"missing: backbone\.cem"):
        load_exactly(acfpn, weights)


def caffe2_name(name):
    name = name.replace("stem.conv1.norm", "res_conv1_bn").replace("stem.conv1", "conv1")
    name = re.sub(r"\.conv(\d)", lambda m: "_branch2" + "abc"[int(m[1]) - 1], name)
    name = (
        name.replace(".shortcut", "_branch1").replace(".norm", "_bn").replace("_bn.weight", "_bn_s")
    )
    return name.replace(".weight", "_w").replace(".bias", "_b").replace(".", "_")


def test_caffe2_imagenet_weights_fill_the_resnet_alone(tmp_path):
    frozen = ("MODEL.RESNETS.NORM", "FrozenBN")
    source = build_model(tiny_config(*frozen)).backbone.bottom_up.state_dict()
    blobs = {caffe2_name(k): v.numpy() for k, v in source.items() if "running" not in k}
    blobs.update(fc1000_w=np.zeros((1000, 256), "f"), conv1_b=np.zeros(16, "f"))
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, 2))
    weights, model = read_weights(str(tmp_path / "R-50.pkl")), build_model(tiny_config(*frozen))
    load_for_training(model, weights)
    torch.testing.assert_close(model.backbone.bottom_up.state_dict(), source, atol=2e-5, rtol=0)
    assert model.backbone.context_gain == 1
    with pytest.raises(InputError, match="DEPTH"):
        load_for_training(build_model(tiny_config(*frozen, "MODEL.RESNETS.DEPTH", 101)), weights)


@pytest.mark.parametrize("name", ["trap.pkl", "trap.pth"])
def test_no_code_in_a_file_is_run(tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (tmp_path / name).open("wb") as file:
        (pickle.dump if name.endswith(".pkl") else torch.save)({"model": MakesAFolder()}, file)
    with pytest.raises(InputError, match="could run code"):
        read_weights(str(tmp_path / name))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pth", "a.pkl", "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} can't be read"):
        read_weights(str(tmp_path / name))


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"model": {"a": torch.ones(1)}, "acfpn_format": 99}, tmp_path / "a.pth")
    with pytest.raises(InputError, match="newer"):
        read_weights(str(tmp_path / "a.pth"))


def weights_of(*pairs):
    """Without the stored settings, which would refuse another depth before any tensor is seen."""
    state = dict(build_model(tiny_config(*pairs)).state_dict())
    del state["backbone.settings"]
    return Weights("trained.pth", state)


@pytest.mark.parametrize(
    ("trained", "built", "fault"),
    [
        ((), ("MODEL.RESNETS.DEPTH", 101), "missing: backbone.bottom_up.res4.6"),
        (("MODEL.RESNETS.DEPTH", 101), (), "unused: backbone.bottom_up.res4.6"),
        ((), ("MODEL.RESNETS.WIDTH_PER_GROUP", 4), "another shape: backbone.bottom_up"),
        (
            ("MODEL.FPN.NORM", "GN"),
            ("MODEL.FPN.NORM", "FrozenBN"),
            "missing: backbone.fpn_lateral2.norm.running_mean",
        ),
        ((), ("MODEL.ROI_HEADS.NUM_CLASSES", 2), "another shape: roi_heads.box_predictor"),
        ((), ("MODEL.MASK_ON", False), "unused: roi_heads.mask_head"),
    ],
)
def test_evaluation_needs_every_tensor_and_training_the_resnet(trained, built, fault):
    weights, model = weights_of(*trained), build_model(tiny_config(*built))
    with pytest.raises(InputError, match=fault):
        load_exactly(model, weights)
    if "bottom_up" in fault:
        with pytest.raises(InputError, match=fault):
            load_for_training(model, weights)
    else:
        load_for_training(model, weights)
        key = "backbone.cem.fuse.weight"
        assert torch.equal(model.state_dict()[key], weights.state[key])


@pytest.mark.parametrize("load", [load_exactly, load_for_training])
def test_non_finite_weights_are_refused(load):
    weights = weights_of()
    weights.state["backbone.am.value.bias"][3] = float("nan")
    with pytest.raises(InputError, match=r"non-finite.*backbone\.am\.value\.bias"):
        load(build_model(tiny_config()), weights)


def test_a_file_that_fills_nothing_is_refused():
    with pytest.raises(InputError, match="fills nothing"):
        load_for_training(build_model(tiny_config()), Weights("vit.pth", {"pos": torch.ones(3)}))
