import copy

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_backbone, build_model

from acfpn_d2 import AttentionGuidedModule, ContextExtractionModule, InputError
from acfpn_d2.config import assign, default_config, flatten
from benchmarks import plain

from .support import ROOT, assert_same_values_and_gradients, randomise, tiny_config

CEM, AM = "MODEL.ACFPN.CEM.", "MODEL.ACFPN.AM."
SWITCHES = [
    {},
    {CEM + "DILATIONS": [3, 6, 12, 18, 24]},
    {CEM + "DILATIONS": [1]},
    {CEM + "DEFORMABLE": False},
    {CEM + "DENSE": False},
    {CEM + "GLOBAL_CONTEXT": False},
    {CEM + "MID_CHANNELS": 96},
    {CEM + "PATH_CHANNELS": 7},
    {CEM + "DROPOUT": 0.3},
    {AM + "CXAM": False},
    {AM + "CNAM": False},
    {AM + "CXAM": False, AM + "CNAM": False},
    {AM + "CXAM_CHANNELS": 3},
    {AM + "CNAM_CHANNELS": 5},
    {AM + "POOLING": "max"},
    {AM + "AFFINITY": "cosine"},
    {AM + "AFFINITY": "cosine", AM + "POOLING": "max"},
    {AM + "STRENGTH": 0.3},
    {"MODEL.RESNETS.RES5_DILATION": 1},
    {"MODEL.FPN.FUSE_TYPE": "avg"},
    {"MODEL.FPN.NORM": "GN"},
    {"MODEL.FPN.NORM": "", "MODEL.FPN.OUT_CHANNELS": 96},
]
each_switch = pytest.mark.parametrize("switch", SWITCHES, ids=str)
STOCK_FPN = {"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone", "MODEL.RESNETS.RES5_DILATION": 1}


def backbone_with(settings):
    # At a width of 32, GroupNorm's groups are single channels and cancel the global branch.
    cfg = tiny_config("MODEL.FPN.OUT_CHANNELS", 64, CEM + "MID_CHANNELS", 64)
    assign(cfg, settings)
    return build_backbone(cfg)


def ours(backbone, c5):
    return backbone.am(backbone.cem(c5), c5)


def theirs(backbone, c5):
    return plain.am(backbone.am, plain.cem(backbone.cem, c5), c5)


def context_parameters(backbone):
    return [*backbone.cem.parameters(), *backbone.am.parameters()]


def test_the_switches_cover_every_key():
    keys = {key for key in flatten(default_config()) if key.startswith("MODEL.ACFPN.")}
    assert keys <= {key for switch in SWITCHES for key in switch}


def test_the_context_block_has_the_documented_parameters():
    backbone = build_backbone(tiny_config(file=ROOT / "configs/mask_rcnn_acfpn_R50.yaml"))
    assert sum(p.numel() for p in context_parameters(backbone)) == 14_971_994
    shapes = {name: tuple(p.shape) for name, p in backbone.named_parameters()}
    expected = {
        "cem.paths.0.reduce.weight": (512, 2048, 1, 1),
        "cem.paths.4.reduce.weight": (512, 3072, 1, 1),
        "cem.paths.4.reduce.norm.bias": (512,),
        "cem.paths.2.offset.weight": (18, 512, 3, 3),
        "cem.paths.2.conv.bias": (256,),
        "cem.global_context.weight": (256, 2048, 1, 1),
        "cem.fuse.weight": (256, 1536, 1, 1),
        "cem.fuse.norm.weight": (256,),
        "am.cxam.query.weight": (128, 256, 1, 1),
        "am.cnam.key.weight": (256, 2048, 1, 1),
        "am.value.bias": (256,),
        "fpn_lateral5.weight": (256, 2048, 1, 1),
    }
    assert expected.items() <= shapes.items()
    assert [path.dilation for path in backbone.cem.paths] == [3, 6, 12, 18, 24]
    assert not backbone.cem.paths[0].offset.weight.any()
    assert backbone.cem.fuse.norm.weight.eq(1).all()
    assert backbone.am.cnam.query.weight.std().item() == pytest.approx(0.01, rel=0.05)
    assert backbone.size_divisibility == 32


@pytest.mark.parametrize("switch", [s for s in SWITCHES if "ACFPN" in str(s)], ids=str)
def test_each_key_changes_the_block(switch):
    outputs = []
    for settings in ({}, switch):
        torch.manual_seed(0)
        backbone = randomise(backbone_with(settings))
        torch.manual_seed(1)
        outputs.append(ours(backbone, torch.randn(1, 256, 5, 5)))
    assert not torch.allclose(*outputs, atol=1e-3)


@each_switch
@pytest.mark.parametrize("shape", [(2, 5, 7), (3, 1, 1), (1, 25, 27)], ids=str)
def test_the_context_block_matches_the_plain_equations(switch, shape, device):
    backbone = randomise(backbone_with(switch)).to(device, torch.float64).eval()
    c5 = torch.randn(shape[0], 256, *shape[1:], dtype=torch.float64, device=device)
    inputs = [c5.requires_grad_(), *context_parameters(backbone)]
    assert_same_values_and_gradients(ours(backbone, c5), theirs(backbone, c5), inputs)


@each_switch
def test_the_pyramid_matches_the_plain_equations(switch):
    backbone = randomise(backbone_with(switch)).double().eval()
    images = torch.randn(2, 3, 75, 101, dtype=torch.float64, requires_grad=True)
    dilated = "MODEL.RESNETS.RES5_DILATION" not in switch
    expected = plain.pyramid(backbone, images, dilated, switch.get("MODEL.FPN.FUSE_TYPE", "sum"))
    actual = backbone(images)
    assert list(actual) == list(expected)
    for name, spec in backbone.output_shape().items():
        assert actual[name].shape[1:] == (
            spec.channels,
            -(-75 // spec.stride),
            -(-101 // spec.stride),
        )
    flat = (torch.cat([level.flatten() for level in out.values()]) for out in (actual, expected))
    assert_same_values_and_gradients(*flat, [images, *backbone.parameters()], rtol=1e-7, atol=1e-7)


@each_switch
def test_no_parameter_is_unused(switch):
    """DistributedDataParallel stops on one that is."""
    backbone = backbone_with(switch)
    sum(level.square().mean() for level in backbone(torch.randn(2, 3, 64, 64)).values()).backward()
    assert [name for name, p in backbone.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("pooling", ["avg", "max"])
@pytest.mark.parametrize(
    ("dtype", "error"), [(None, 1e-3), (torch.float16, 0.1), (torch.bfloat16, 0.25)], ids=str
)
def test_lower_precisions_stay_near_float64(device, pooling, dtype, error, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    backbone = randomise(backbone_with({AM + "POOLING": pooling})).to(device)
    for path in backbone.cem.paths:  # mid-cell: rounding across a cell's edge makes gradients jump
        path.offset.weight.data /= 50
        path.offset.bias.data = torch.randint_like(path.offset.bias, -2, 2) + 0.5
    exact = copy.deepcopy(backbone).double()
    c5, probe = torch.randn(2, 256, 9, 11, device=device), torch.randn(2, 64, 9, 11, device=device)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        actual = ours(backbone, c5)
    expected = theirs(exact, c5.double())
    for out in (actual, expected):
        (out * probe).sum().backward()
    assert (actual - expected).norm() < error / 5 * expected.norm()
    for low, high in zip(context_parameters(backbone), context_parameters(exact), strict=True):
        slack = 3 if pooling == "max" and dtype else 1  # rounding may pick another best query
        assert (low.grad - high.grad).norm() < slack * error * high.grad.norm()


def test_the_modules_work_alone():
    cem, am = ContextExtractionModule(24, 32, mid_channels=32), AttentionGuidedModule(32, 24)
    c5 = torch.randn(1, 24, 3, 4)
    torch.testing.assert_close(am(cem(c5), c5), plain.am(am, plain.cem(cem, c5), c5))


def test_dropout_is_for_training_only():
    cem, c5 = backbone_with({CEM + "DROPOUT": 0.5}).cem, torch.randn(1, 256, 4, 4)
    assert not torch.equal(cem(c5), cem(c5))
    assert torch.equal(cem.eval()(c5), cem(c5))


@pytest.mark.parametrize(
    ("stages", "levels"), [(["res3", "res4", "res5"], "3456"), (["res2", "res3", "res4"], "2345")]
)
def test_in_features_choose_the_levels(stages, levels):
    out = backbone_with({"MODEL.FPN.IN_FEATURES": stages})(torch.randn(2, 3, 128, 128))
    assert {name: x.shape[-1] for name, x in out.items()} == {
        f"p{n}": 128 >> int(n) for n in levels
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (CEM + "DILATIONS", []),
        (CEM + "DILATIONS", [3, 0]),
        (CEM + "DILATIONS", [1.5]),
        (CEM + "DILATIONS", 3),
        (CEM + "DENSE", "no"),
        (CEM + "MID_CHANNELS", 48),
        (CEM + "PATH_CHANNELS", 0),
        (CEM + "DROPOUT", 1.0),
        (AM + "CXAM_CHANNELS", -1),
        (AM + "POOLING", "mean"),
        ("MODEL.FPN.OUT_CHANNELS", 40),
        ("MODEL.FPN.FUSE_TYPE", "cat"),
        ("MODEL.FPN.NORM", "gn"),
        ("MODEL.FPN.IN_FEATURES", ["res2", "res5"]),
        ("MODEL.FPN.IN_FEATURES", ["res5"]),
        ("MODEL.FPN.IN_FEATURES", []),
        ("MODEL.RESNETS.OUT_FEATURES", ["res4"]),
        ("MODEL.RESNETS.RES5_DILATION", 4),
        ("MODEL.RESNETS.DEPTH", 51),
    ],
)
def test_a_bad_setting_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=key):
        backbone_with({key: value})


@pytest.mark.parametrize(("dilation", "equal"), [(1, "23456"), (2, "56")])
@pytest.mark.parametrize("fuse_type", ["sum", "avg"])
def test_a_plain_fpn_loads_with_the_context_silent(tmp_path, dilation, equal, fuse_type):
    shared = {"MODEL.RESNETS.STRIDE_IN_1X1": True, "MODEL.FPN.FUSE_TYPE": fuse_type}
    fpn = backbone_with({**shared, **STOCK_FPN}).double().eval()
    DetectionCheckpointer(fpn, str(tmp_path)).save("fpn")
    backbone = backbone_with({**shared, "MODEL.RESNETS.RES5_DILATION": dilation}).double().eval()
    DetectionCheckpointer(backbone).load(str(tmp_path / "fpn.pth"))
    images = torch.randn(1, 3, 64, 96, dtype=torch.float64)
    actual, expected = backbone(images), fpn(images)
    for level in equal:
        torch.testing.assert_close(actual[f"p{level}"], expected[f"p{level}"])


def test_training_brings_a_silent_context_in_and_a_checkpoint_keeps_its_place():
    backbone, images = backbone_with({"SOLVER.WARMUP_ITERS": 4}), torch.randn(2, 3, 32, 32)
    backbone.load_state_dict(backbone_with(STOCK_FPN).state_dict(), strict=False)
    with torch.no_grad():
        backbone(images)
    assert backbone.context_gain == 0
    backbone(images)["p5"].square().sum().backward()
    assert backbone.cem.fuse.weight.grad.any()

    resumed = backbone_with({"SOLVER.WARMUP_ITERS": 4})
    resumed.load_state_dict(backbone.state_dict())
    gains = []
    for _ in range(4):
        resumed(images)
        gains.append(resumed.context_gain.item())
    assert gains == [0.5, 0.75, 1, 1]


def test_imagenet_weights_leave_the_context_on():
    backbone = backbone_with({})
    backbone.load_state_dict(backbone.bottom_up.state_dict(prefix="bottom_up."), strict=False)
    assert backbone.context_gain == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (CEM + "DILATIONS", [1, 3]),
        (CEM + "DILATIONS", [1, 2, 3]),
        (CEM + "DEFORMABLE", False),
        (AM + "POOLING", "max"),
        ("MODEL.RESNETS.RES5_DILATION", 1),
        ("MODEL.RESNETS.STRIDE_IN_1X1", True),
        ("MODEL.FPN.FUSE_TYPE", "avg"),
        ("INPUT.FORMAT", "RGB"),
        ("MODEL.RESNETS.DEPTH", 101),
    ],
)
def test_the_stock_checkpointer_refuses_weights_of_other_settings(tmp_path, key, value):
    DetectionCheckpointer(backbone_with({}), str(tmp_path)).save("trained")
    with pytest.raises(InputError, match=key):
        DetectionCheckpointer(backbone_with({key: value})).load(str(tmp_path / "trained.pth"))


@pytest.mark.parametrize("other_size", [(96, 160), (60, 50)])
def test_detections_do_not_depend_on_the_rest_of_the_batch(other_size):
    model = build_model(tiny_config()).eval()
    image, other = ({"image": 255 * torch.rand(3, *size)} for size in ((50, 60), other_size))
    with torch.no_grad():
        alone, together = model([image])[0]["instances"], model([other, image])[1]["instances"]
    assert len(alone) == 10
    torch.testing.assert_close(together.scores, alone.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        together.pred_boxes.tensor, alone.pred_boxes.tensor, atol=0.01, rtol=0
    )
