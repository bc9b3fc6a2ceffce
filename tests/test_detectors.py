"""RetinaNet, DetNet, Keypoint R-CNN, and AC-FPN on other networks."""

import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.modeling import build_backbone, build_model
from detectron2.modeling.backbone import BasicStem, RegNet, ResNet
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.backbone.regnet import ResBottleneckBlock, SimpleStem

from acfpn_cli import train_main
from acfpn_d2 import ACFPN, InputError, Trainer
from acfpn_d2.checkpoint import load_for_training, read_weights
from acfpn_d2.config import assign
from benchmarks import plain

from .support import CLASSES, detections, load, narrowed, randomise, refusal, tiny_args

DETNET, RETINANET = "baselines/faster_rcnn_detnet59.yaml", "retinanet_acfpn_R50.yaml"
STAGES = ["res2", "res3", "res4", "res5"]


def resnet18():
    return ResNet(BasicStem(), ResNet.make_default_stages(18), out_features=STAGES)


def regnet():
    widths = {"stem_width": 8, "w_a": 36.44, "w_0": 24, "w_m": 2.49, "group_width": 8}
    blocks = {"stem_class": SimpleStem, "block_class": ResBottleneckBlock}
    return RegNet(**blocks, **widths, depth=13, norm="BN", out_features=["s1", "s2", "s3", "s4"])


@pytest.mark.parametrize("network", [resnet18, regnet])
def test_any_backbone_takes_one_line(network):
    backbone, images = ACFPN(network()).eval(), torch.randn(1, 3, 64, 96)
    out = backbone(images)
    assert {name: tuple(x.shape[1:]) for name, x in out.items()} == {
        f"p{n}": (256, -(-64 // 2**n), -(-96 // 2**n)) for n in range(2, 7)
    }
    c5 = backbone.bottom_up(images)[backbone.in_features[-1]]
    context = plain.am(backbone.am, plain.cem(backbone.cem, c5), c5)
    expected = backbone.fpn_output5(backbone.fpn_lateral5(c5) + context)
    torch.testing.assert_close(out["p5"], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"in_features": ["res4", "s4"]}, "the network gives"),
        ({"in_features": ["res2", "res4"]}, "strides"),
        ({"top_block": LastLevelP6P7(256, 256, "res4")}, "not the last"),
    ],
)
def test_a_network_that_makes_no_pyramid_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        ACFPN(resnet18(), **options)


def test_retinanets_levels_start_as_stock_ones():
    stock = build_backbone(narrowed("baselines/retinanet_fpn_R50.yaml")).double().eval()
    backbone = build_backbone(narrowed(RETINANET)).double().eval()
    assert not backbone.load_state_dict(stock.state_dict(), strict=False).unexpected_keys
    assert backbone.output_shape() == stock.output_shape()
    images = torch.randn(1, 3, 128, 160, dtype=torch.float64)
    for level in ("p5", "p6", "p7"):
        torch.testing.assert_close(backbone(images)[level], stock(images)[level])


def test_retinanets_detections_do_not_depend_on_the_rest_of_the_batch():
    model = randomise(build_model(narrowed(RETINANET))).eval()
    image, other = ({"image": 255 * torch.rand(3, *size)} for size in ((50, 60), (96, 160)))
    with torch.no_grad():
        alone, together = model([image])[0]["instances"], model([other, image])[1]["instances"]
    assert len(alone) == 10
    assert torch.equal(alone.scores, together.scores)


def retinanet_args(tmp_path, data, *pairs, run="run"):
    (file := tmp_path / "retinanet.yaml").write_text(narrowed(RETINANET).dump())
    return tiny_args(tmp_path / run, data, *pairs, flags=["--config-file", file])


def test_retinanet_takes_its_classes_from_the_data(coco, tmp_path):
    data = coco.save()
    train_main(retinanet_args(tmp_path, data))
    checkpoint = load(tmp_path / "run/model_final.pth")
    assert checkpoint["class_names"] == CLASSES
    assert len(checkpoint["model"]["head.cls_score.bias"]) == 9 * len(CLASSES)
    trained = detections(tmp_path / "run")
    assert trained

    torch.save({"model": checkpoint["model"]}, tmp_path / "unnamed.pth")
    for weights in ("run/model_final.pth", "unnamed.pth"):
        args = retinanet_args(tmp_path, data, "MODEL.WEIGHTS", tmp_path / weights, run="again")
        train_main(["--eval-only", *args])
        assert detections(tmp_path / "again") == trained

    model = build_model(narrowed(RETINANET)).eval()  # with COCO's 80 classes
    DetectionCheckpointer(model).load(str(tmp_path / "run/model_final.pth"))
    with pytest.raises(InputError, match="cls_score"):
        model([{"image": torch.rand(3, 64, 64)}])


@pytest.mark.parametrize("key", ["MODEL.MASK_ON", "TEST.AUG.ENABLED"])
def test_retinanet_refuses_what_it_cannot_do(coco, tmp_path, capsys, key):
    assert key in refusal(capsys, retinanet_args(tmp_path, coco.save(), key, True))


def test_detnet_has_its_layout():
    backbone = randomise(build_backbone(narrowed(DETNET))).double().eval()
    net, images = backbone.bottom_up, torch.randn(1, 3, 128, 192, dtype=torch.float64)
    c = list(net(images).values())
    assert [128 // x.shape[2] for x in c] == [4, 8, 16, 16, 16]
    for stage in (net.det5, net.det6):
        assert [block.shortcut is not None for block in stage] == [True, False, False]
        assert [block.conv2.dilation for block in stage] == [(2, 2)] * 3
    m6 = backbone.fpn_lateral6(c[4])
    m5 = backbone.fpn_lateral5(c[3]) + m6
    m4 = backbone.fpn_lateral4(c[2]) + m5
    m3 = backbone.fpn_lateral3(c[1]) + F.interpolate(m4, scale_factor=2)
    out = backbone(images)
    for level, merged in {3: m3, 4: m4, 5: m5[..., ::2, ::2], 6: m6[..., ::4, ::4]}.items():
        expected = getattr(backbone, f"fpn_output{level}")(merged)
        torch.testing.assert_close(out[f"p{level}"], expected)


@pytest.mark.parametrize("name", [DETNET, "cascade_mask_rcnn_acfpn_X152.yaml"])
def test_an_imagenet_resnet_fills_the_layers_that_it_shares(name, tmp_path):
    cfg, source = narrowed(name), narrowed(name)
    cfg.MODEL.RESNETS.NORM = source.MODEL.RESNETS.NORM = "FrozenBN"
    assign(source, {"MODEL.BACKBONE.NAME": "build_resnet_backbone"})
    source.MODEL.RESNETS.OUT_FEATURES = STAGES
    source.MODEL.RESNETS.DEFORM_ON_PER_STAGE = [False] * 4
    state = {key: x.numpy() for key, x in build_backbone(source).state_dict().items()}
    content = {"model": state, "__author__": "torchvision", "matching_heuristics": True}
    (tmp_path / "resnet.pkl").write_bytes(pickle.dumps(content))
    model = build_model(cfg)
    load_for_training(model, read_weights(str(tmp_path / "resnet.pkl")))
    loaded = model.backbone.bottom_up.state_dict()
    shared = state.keys() & loaded.keys()
    assert "res4.5.conv2.weight" in shared
    assert all((loaded[key].numpy() == state[key]).all() for key in shared)


def test_deformable_stages_are_detectron2s():
    pytest.importorskip("detectron2._C", exc_type=ImportError)
    cfg = narrowed("cascade_mask_rcnn_acfpn_X152.yaml")
    cfg.MODEL.RESNETS.DEPTH, cfg.MODEL.BACKBONE.FREEZE_AT = 50, 3
    cfg.MODEL.RESNETS.NUM_GROUPS = 1  # the stock layer has no groups on the CPU
    ours = randomise(build_backbone(cfg).bottom_up).double().eval()
    cfg.MODEL.BACKBONE.NAME = "build_resnet_backbone"
    stock = build_backbone(cfg).double().eval()
    stock.load_state_dict(ours.state_dict())
    trained = [[(n, p.requires_grad) for n, p in net.named_parameters()] for net in (ours, stock)]
    assert trained[0] == trained[1]
    images = torch.randn(1, 3, 32, 48, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(ours(images), stock(images), atol=1e-4, rtol=1e-4)


def test_context_weights_are_not_dropped_in_silence(tmp_path):
    trained = build_model(narrowed("panet_acfpn_R50.yaml"))
    DetectionCheckpointer(trained, str(tmp_path)).save("trained")
    baseline = build_model(narrowed("baselines/panet_fpn_R50.yaml")).eval()
    DetectionCheckpointer(baseline).load(str(tmp_path / "trained.pth"))
    with pytest.raises(InputError, match=r"backbone\.cem"):
        baseline([{"image": torch.rand(3, 64, 64)}])


def test_keypoint_rcnn_trains_and_is_scored(coco, tmp_path, request):
    coco.categories = coco.categories[:1]
    for one in coco.annotations:
        x, y, width, height = one["bbox"]
        corners = [x + 2, y + 2, 2, x + width - 2, y + height - 2, 2]
        one.update(category_id=1, keypoints=corners, num_keypoints=2)
    names = {"keypoint_names": ["first", "last"], "keypoint_flip_map": []}
    register_coco_instances("tests_keypoints", names, str(coco.save()), str(coco.folder / "images"))
    for catalog in (DatasetCatalog, MetadataCatalog):
        request.addfinalizer(lambda catalog=catalog: catalog.remove("tests_keypoints"))
    cfg = narrowed("keypoint_rcnn_acfpn_R50.yaml")
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = ("tests_keypoints",)
    cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS, cfg.TEST.KEYPOINT_OKS_SIGMAS = 2, [0.1, 0.1]
    cfg.OUTPUT_DIR = str(tmp_path / "run")
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    assert list(trainer.train()) == ["bbox", "keypoints"]
    assert len(detections(tmp_path / "run")[0]["keypoints"]) == 6
    steps = (tmp_path / "run/metrics.json").read_text().splitlines()
    assert any(json.loads(step).get("loss_keypoint", 0) > 0 for step in steps)
