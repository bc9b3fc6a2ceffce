"""The fast layers against the stock ones, alone and in a whole detector."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from detectron2.data import DatasetCatalog
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import build_backbone, build_model
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.utils.events import EventStorage
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import roi_align

from acfpn_d2 import (
    ACFPN,
    ACFPNRCNN,
    ContextExtractionModule,
    InputError,
    Predictor,
    Trainer,
    get_config,
    speed_up,
)
from acfpn_d2.data import Mapper
from acfpn_d2.modeling.fast import TWINS
from acfpn_d2.modeling.fast.layers import SparseROIAlign
from acfpn_d2.modeling.methods import AUTO, METHODS
from acfpn_d2.ops import channels_last_conv, conv, sparse_roi_align
from benchmarks import plain

from .support import (
    CUDAS_METHODS,
    CocoFile,
    assert_same_values_and_gradients,
    checkpoint_of,
    config_for,
    narrowed,
    randomise,
    tiny_config,
)

sides = st.integers(1, 24)


def leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


@given(
    size=st.tuples(sides, sides),
    bins=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    ratio=st.integers(0, 3),
    count=st.integers(0, 12),
    whole=st.booleans(),
    seed=st.integers(0, 999),
)
def test_roi_align_is_torchvisions(size, bins, ratio, count, whole, seed):
    """Boxes reach past every edge. Whole numbers give empty boxes, and samples on cell borders."""
    torch.manual_seed(seed)
    x = leaf(2, 3, *size)
    corners = (1.6 * torch.rand(count, 2, 2, dtype=x.dtype) - 0.3) * 4 * torch.tensor(size[::-1])
    boxes = (corners.div(8).round() * 8 + 1 if whole else corners).sort(dim=1).values.flatten(1)
    regions = torch.cat([torch.randint(2, (count, 1)), boxes], dim=1)
    expected = roi_align(x, regions, bins, 0.25, ratio, aligned=True)
    assert_same_values_and_gradients(sparse_roi_align(x, regions, bins, 0.25, ratio), expected, [x])


def test_a_box_that_is_not_finite_spoils_no_other():
    x, regions = torch.randn(1, 2, 8, 8), torch.tensor([[0, 1, 1, 6, 6.0]]).repeat(3, 1)
    regions[1, 3], regions[2, 4] = torch.nan, torch.inf
    expected = roi_align(x, regions[:1], 2, aligned=True)
    torch.testing.assert_close(sparse_roi_align(x, regions, (2, 2), 1, 0)[:1], expected)


def test_boxes_keep_their_precision_on_a_bf16_map(device):
    x = torch.randn(1, 4, 8, 900, device=device).bfloat16()
    regions = torch.tensor([[0, 833.0, 1, 835.5, 6]], device=device)
    actual = speed_up(SparseROIAlign((2, 2), 1.0, 0), "auto,+sparse_roi_align")(x, regions)
    expected = roi_align(x.float(), regions, 2, aligned=True)
    torch.testing.assert_close(actual.float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "groups"),
    [(1, 1, 1, 1), (1, 2, 1, 1), (1, 1, 1, 2), (3, 1, 2, 1), (3, 2, 1, 2)],
)
@pytest.mark.parametrize("size", [(5, 7), (1, 2)])
def test_the_convolution_is_torchs(size, kernel, stride, dilation, groups, mixed, monkeypatch):
    monkeypatch.setattr(conv, "_SLOW_WEIGHT_GRADIENT", mixed)
    inputs = [leaf(2, 32, *size), leaf(18, 32 // groups, kernel, kernel), leaf(18)]
    geometry = ((stride,) * 2, (kernel // 2 * dilation,) * 2, (dilation,) * 2, groups)
    actual = channels_last_conv(*inputs, geometry)
    assert_same_values_and_gradients(actual, F.conv2d(*inputs, *geometry), inputs)


@pytest.mark.parametrize("channels", [4, 8])
def test_a_narrow_strided_convolution_has_the_right_gradient_in_float32(channels):
    """In float64, torch doesn't use oneDNN."""
    x, weight = torch.randn(8, channels, 32, 32), torch.randn(8, channels, 1, 1, requires_grad=True)
    actual = channels_last_conv(x, weight, None, ((2, 2), (0, 0), (1, 1), 1))
    expected = F.conv2d(x, weight, stride=2)
    assert_same_values_and_gradients(actual, expected, [weight], rtol=1e-3, atol=1e-3)


def test_a_wide_folded_convolution_keeps_no_copy_of_its_weights():
    stock = Conv2d(1024, 4, 1, bias=False, norm=FrozenBatchNorm2d(4)).double()
    stock.norm.weight.normal_(), stock.norm.running_mean.normal_()
    x, kept = leaf(1, 1024, 33, 33), []
    expected = stock(x)
    with saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        actual = speed_up(torch.nn.Sequential(stock))(x)
    weights = [one for one in kept if one.shape == stock.weight.shape]
    assert [one.data_ptr() for one in weights] == [stock.weight.data_ptr()]
    assert_same_values_and_gradients(actual, expected, [x, stock.weight])


@pytest.mark.parametrize("share", [0, 0.02, 1])
def test_the_rpn_head_has_the_dense_gradient_at_a_sparse_ones_cost(share, device):
    stock = StandardRPNHead(in_channels=8, num_anchors=3).to(device).double()
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    fast = speed_up(copy.deepcopy(stock), "auto,+sparse_rpn")
    levels = [leaf(2, 8, 19, 23, device=device), leaf(2, 8, 1, 2, device=device)]
    results, costs = [], []
    for head in (fast, stock):
        out = torch.cat([x.flatten() for kind in head(levels) for x in kind])
        torch.manual_seed(1)
        probe = torch.randn_like(out) * (torch.rand_like(out) < share / 15 if share < 1 else 1)
        with FlopCounterMode(display=False) as counter:
            results.append([out, *torch.autograd.grad(out, [*levels, *head.parameters()], probe)])
        costs.append(counter.get_total_flops())
    torch.testing.assert_close(*results)
    assert share == 1 or costs[0] < costs[1] / 10


def frozen(name, speed_ups="auto"):
    """A model in float64, with FrozenBN statistics that matter."""
    cfg = narrowed(name)
    cfg.MODEL.SPEED_UPS = speed_ups
    cfg.MODEL.RESNETS.NORM, cfg.MODEL.BACKBONE.FREEZE_AT = "FrozenBN", 2
    cfg.MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO = cfg.MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO = 0
    model = randomise(build_model(cfg)).double()
    for norm in model.modules():
        if isinstance(norm, FrozenBatchNorm2d):
            norm.weight.uniform_(0.2, 0.6), norm.running_var.uniform_(0.5, 2)
            norm.bias.normal_(std=0.1), norm.running_mean.normal_(std=0.1)
    return cfg, model


def in_float32(_, __, out):
    """detectron2's NMS takes nothing wider."""
    return out.float() if torch.is_tensor(out) else [in_float32(_, __, part) for part in out]


EVERY_METHOD = ",+".join(["none", *METHODS])


@pytest.mark.parametrize(
    ("name", "speed_ups"),
    [
        *((name, "auto") for name in ("mask_rcnn", "cascade_mask_rcnn", "mask_panet")),
        ("mask_rcnn", "none"),
        ("mask_rcnn", EVERY_METHOD),
        ("mask_rcnn", CUDAS_METHODS),
        ("mask_rcnn", "auto,-channels_last,-channels_last_rest"),
    ],
)
def test_a_whole_detector_equals_the_plain_one(name, speed_ups, coco, tmp_path, device):
    cfg, ours = frozen(f"{name}_acfpn_R50.yaml", speed_ups)
    stock = plain.detector(cfg, ours.to(device))
    assert not any(type(module) in TWINS.values() for module in stock.modules())
    mapper = Mapper(config_for(coco.save(), tmp_path), is_train=True)
    batch = [mapper(record) for record in DatasetCatalog.get("tests_train")[:2]]
    results = []
    for model in (ours, stock):
        for part, module in model.named_modules():
            if part.endswith(("rpn_head", "cls_score", "bbox_pred", ".predictor")):
                module.register_forward_hook(in_float32)
        torch.manual_seed(0)
        with EventStorage():
            losses = model(batch)
        sum(losses.values()).backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        with torch.no_grad():
            found = model.eval()(batch)[1]["instances"]
        assert len(found) == 10
        results.append([losses, gradients, found.scores, found.pred_boxes.tensor, found.pred_masks])
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)


def test_changed_weights_and_statistics_take_effect_at_once():
    backbone, images = frozen("mask_rcnn_acfpn_R50.yaml")[1].backbone.eval(), leaf(1, 3, 32, 32)
    stem = backbone.bottom_up.stem.conv1
    outputs = [backbone(images)["p2"]]
    for tensor in (stem.weight, stem.norm.running_var):
        tensor.data *= 2
        outputs.append(backbone(images)["p2"])
        assert not torch.allclose(*outputs[-2:])


def test_checkpoints_and_a_lone_backbones_levels_have_the_stock_layout():
    assert all(x.is_contiguous() for x in build_model(tiny_config()).state_dict().values())
    levels = build_backbone(tiny_config())(torch.randn(2, 3, 64, 64))
    assert all(x.is_contiguous() for x in levels.values())


class ViewingHead(StandardRPNHead):
    def forward(self, features):
        assert all(x.view(len(x), -1).isfinite().all() for x in (*features, self.conv(features[0])))
        return super().forward(features)


@pytest.mark.parametrize("backbone", ["build_resnet_acfpn_backbone", "build_resnet_fpn_backbone"])
def test_other_peoples_modules_get_the_stock_layout(backbone):
    undilated = ("MODEL.BACKBONE.NAME", backbone, "MODEL.RESNETS.RES5_DILATION", 1)
    parts = ACFPNRCNN.from_config(tiny_config(*undilated))
    parts["proposal_generator"].rpn_head.__class__ = ViewingHead
    with torch.no_grad():
        assert len(ACFPNRCNN(**parts).eval()([{"image": torch.rand(3, 64, 64)}])[0]["instances"])


@pytest.mark.parametrize(
    "name", ["mask_rcnn_acfpn_R50", "mask_panet_acfpn_R50", "retinanet_acfpn_R50"]
)
def test_a_built_detector_is_on_the_fast_layers_unless_they_are_turned_off(name, tmp_path):
    def layers_of(model):
        return {type(module) for module in model.modules()}

    checkpoint = checkpoint_of(name, tmp_path)
    assert get_config(name).MODEL.SPEED_UPS == "auto"
    for model in (
        build_model(narrowed(f"{name}.yaml")),
        Predictor.from_checkpoint(checkpoint).model,
    ):
        assert not layers_of(model) & set(TWINS)
    off = Predictor.from_checkpoint(checkpoint, settings={"MODEL.SPEED_UPS": "none"}).model
    assert not layers_of(off) & set(TWINS.values())


def test_only_builders_and_detectors_change_a_network():
    assert not {type(module) for module in build_backbone(tiny_config()).modules()} & set(TWINS)
    network = build_backbone(tiny_config("MODEL.BACKBONE.NAME", "build_resnet_backbone"))
    before = [type(module) for module in network.modules()]
    backbone = ACFPN(network, ["res4", "res5"])
    assert [type(module) for module in network.modules()] == before
    assert not {type(module) for module in speed_up(backbone).modules()} & set(TWINS)


@pytest.fixture(scope="module")
def step_of(tmp_path_factory):
    """For a ``MODEL.SPEED_UPS``: each operator of a training step, with its inputs' strides."""
    folder = tmp_path_factory.mktemp("steps")
    cfg = config_for(CocoFile(folder / "set").save(), folder, "MODEL.RESNETS.NORM", "FrozenBN")
    batch = [Mapper(cfg, is_train=True)(DatasetCatalog.get("tests_train")[0])]

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            self.seen.append((operator, [x.stride() for x in args if torch.is_tensor(x)]))
            return operator(*args, **(kwargs or {}))

    def step(speed_ups, network):
        torch.manual_seed(0)
        cfg.MODEL.BACKBONE.NAME = f"build_{network}_acfpn_backbone"
        cfg.MODEL.TIMM.NAME = "test_convnext"
        cfg.MODEL.SPEED_UPS, log = speed_ups, Log()
        model, log.seen = build_model(cfg), []
        optimizer = Trainer.build_optimizer(cfg, model)
        with log, EventStorage():
            sum(model(batch).values()).backward()
            optimizer.step()
        return log.seen

    return step


@pytest.mark.parametrize("method", METHODS)
def test_each_method_runs_by_default_on_the_cpu_and_has_a_switch(method, step_of, monkeypatch):
    monkeypatch.setattr("acfpn_d2.modeling.cem._WORTH_REPEATING", 0)
    step = partial(step_of, network="timm" if method == "depthwise_gradient" else "resnet")
    assert step("auto") == step(f"auto,+{method}") != step(f"auto,-{method}")


def test_cuda_gets_only_the_methods_that_are_known_to_win(monkeypatch):
    on_gpu = SimpleNamespace(is_cpu=False, is_cuda=True)
    for autocast, more in ((False, []), (True, ["channels_last"])):
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda _, on=autocast: on)
        used = [method for method in METHODS if AUTO.use(method, on_gpu)]
        assert used == [*more, "sampled_table", "blocked_gate", "blocked_match"]


@pytest.mark.parametrize(
    "text", ["off", "auto,folded_norm", "auto,-fold", "none,+fused_sgd,-fused_sgd"]
)
def test_unknown_speed_ups_are_refused(text):
    with pytest.raises(InputError, match=r"MODEL\.SPEED_UPS"):
        build_model(tiny_config("MODEL.SPEED_UPS", text))


@pytest.mark.parametrize("autocast", [False, True])
def test_repeated_paths_keep_less_and_give_the_same_gradients(autocast, monkeypatch):
    cem = randomise(ContextExtractionModule(8, 32, mid_channels=32, path_channels=16))
    c5, results, kept = torch.randn(2, 8, 9, 7, requires_grad=True), [], []
    for least in (2**30, 0):
        monkeypatch.setattr("acfpn_d2.modeling.cem._WORTH_REPEATING", least)
        kept.append(sizes := [])
        with (
            saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x),
            torch.autocast("cpu", enabled=autocast),
        ):
            results.append(cem(c5))
    assert sum(kept[1]) < 0.4 * sum(kept[0])
    assert_same_values_and_gradients(*results, [c5, *cem.parameters()], rtol=0, atol=0)
