from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultPredictor
from detectron2.modeling import StandardROIHeads, build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torchvision.ops import roi_align

from acfpn_cli import main, train_main
from acfpn_d2 import ACFPN, ACFPNRCNN, InputError
from acfpn_d2.config import assign
from acfpn_d2.data import Mapper, read_image
from acfpn_d2.inference import Detections
from acfpn_d2.modeling.precision import reduced_dtype

from .support import (
    CUDAS_METHODS,
    config_for,
    load,
    narrowed,
    randomise,
    refusal,
    tiny_args,
    tiny_config,
)


class CudaAutocastRule(TorchFunctionMode):
    """CUDA's autocast runs these in float32. The CPU's leaves them in their input's dtype."""

    WIDENED = (F.group_norm, F.layer_norm, F.interpolate, F.softmax, torch.exp, torch.rsqrt)

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function in self.WIDENED and torch.is_autocast_enabled("cpu"):
            args = (args[0].float(), *args[1:])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cascade_mask_rcnn_acfpn_R50", {}),
        ("mask_panet_acfpn_R50", {"MODEL.ROI_BOX_HEAD.NORM": "GN"}),
        ("retinanet_acfpn_R50", {}),
        ("keypoint_rcnn_acfpn_R50", {}),
        ("cascade_mask_rcnn_acfpn_X152", {"MODEL.RESNETS.DEPTH": 50}),
        (
            "cascade_mask_rcnn_acfpn_X152",
            {"MODEL.RESNETS.DEPTH": 50, "MODEL.RESNETS.DEFORM_MODULATED": True},
        ),
    ],
)
@pytest.mark.parametrize(
    ("rule", "speed_ups"),
    [(nullcontext, "auto"), (nullcontext, "none"), (CudaAutocastRule, CUDAS_METHODS)],
    ids=["fast", "stock", "emulated"],
)
def test_bfloat16_computes_in_it_and_answers_in_float32(
    name, settings, rule, speed_ups, coco, tmp_path, device
):
    cfg = narrowed(f"{name}.yaml")
    own = {"MODEL.DEVICE": device, "MODEL.PRECISION": "bfloat16", "MODEL.SPEED_UPS": speed_ups}
    assign(cfg, {**settings, **own})
    model, seen = build_model(cfg), set()
    model.backbone.register_forward_hook(
        lambda _, __, out: seen.update(x.dtype for x in out.values())
    )
    mapper = Mapper(config_for(coco.save(), tmp_path), is_train=True)
    batch = [mapper(record) for record in DatasetCatalog.get("tests_train")[:2]]
    with torch.no_grad(), rule():
        found = Detections.found_by(model.eval(), batch[0])
    results = [found.scores, found.boxes, found.masks, *found.others.values()]
    assert {x.dtype for x in results if x is not None} == {torch.float32}
    if not cfg.MODEL.KEYPOINT_ON:
        with EventStorage(), rule():
            sum(model.train()(batch).values()).backward()
        assert all(p.grad.isfinite().all() and p.dtype == torch.float32 for p in model.parameters())
    assert seen == {torch.bfloat16}


class OwnHeads(StandardROIHeads):
    pass


@pytest.mark.parametrize("heads", [StandardROIHeads, OwnHeads])
@pytest.mark.parametrize("speed_ups", ["auto", "none"])
@pytest.mark.parametrize("given_boxes", [False, True])
def test_anybodys_heads_pool_at_the_precise_boxes_in_bfloat16(
    heads, speed_ups, given_boxes, device
):
    parts = ACFPNRCNN.from_config(tiny_config("MODEL.SPEED_UPS", speed_ups))
    parts["roi_heads"].__class__ = heads
    roi_heads, pooled = ACFPNRCNN(**parts).to(device).eval().roi_heads, []
    levels = {
        f"p{n}": torch.randn(1, 64, 8, 1024 >> n, device=device).bfloat16() for n in range(2, 6)
    }
    boxes = Boxes(torch.tensor([[833.0, 1, 839.5, 9]], device=device))
    regions = Instances((32, 1024), proposal_boxes=boxes, pred_boxes=boxes)
    regions.pred_classes = torch.zeros(1, dtype=torch.long, device=device)
    pooler = roi_heads.mask_pooler if given_boxes else roi_heads.box_pooler
    pooler.register_forward_hook(lambda _, __, out: pooled.append(out))
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        if given_boxes:
            roi_heads.forward_with_given_boxes(levels, [regions])
        else:
            roi_heads(None, levels, [regions])
    size = pooler.output_size
    expected = roi_align(levels["p2"].float(), [boxes.tensor], size, 0.25, 1, aligned=True)
    torch.testing.assert_close(pooled[0].float(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("interface", ["train", "eval-only", "predict", "DefaultPredictor"])
def test_every_interface_runs_in_the_precision_that_is_set(
    interface, precision, finished_run, tmp_path, request
):
    seen, (folder, data) = set(), finished_run
    weights, photo = folder / "model_final.pth", data.parent / "images/img1.png"

    def note(module, _, out):
        if isinstance(module, ACFPN):
            seen.add(out["p2"].dtype)

    request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(note).remove)
    pairs = ["MODEL.PRECISION", precision, "MODEL.WEIGHTS", str(weights)]
    if interface == "predict":
        main(["predict", str(weights), str(photo), "--output", str(tmp_path), "--set", *pairs[:2]])
    elif interface == "DefaultPredictor":
        DefaultPredictor(tiny_config(*pairs, file=folder / "config.yaml"))(read_image(str(photo)))
    else:
        flags = ["--eval-only"] if interface == "eval-only" else []
        train_main(tiny_args(tmp_path, data, *pairs, flags=flags))
    assert seen == {getattr(torch, precision)}


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, None)])
def test_reduced_never_emulates(native, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native, raising=False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert reduced_dtype("reduced", "cpu") == dtype
    assert reduced_dtype("reduced", "cuda") == (dtype or torch.float16)
    assert reduced_dtype("float32", "cuda") is None


@pytest.mark.parametrize("precision", ["reduced", "bfloat16"])
def test_a_run_trains_in_reduced_precision(precision, coco, tmp_path, device):
    pairs = ["MODEL.PRECISION", precision, "MODEL.DEVICE", device]
    train_main(tiny_args(tmp_path / "run", coco.save(), *pairs))
    state = load(tmp_path / "run/model_final.pth")["model"]
    assert {x.dtype for x in state.values() if x.is_floating_point()} == {torch.float32}


def test_a_precision_that_would_be_ignored_is_refused(coco, tmp_path, capsys):
    with pytest.raises(InputError, match=r"MODEL\.PRECISION"):
        build_model(tiny_config("MODEL.PRECISION", "half"))
    pairs = ["MODEL.PRECISION", "reduced", "MODEL.META_ARCHITECTURE", "GeneralizedRCNN"]
    assert "ACFPNRCNN" in refusal(capsys, tiny_args(tmp_path / "run", coco.save(), *pairs))


def compiled_and_eager(device, *pairs):
    torch.compiler.reset()
    shallow = ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]
    shallow += ["MODEL.RESNETS.RES5_DILATION", 1, "MODEL.RESNETS.NORM", "FrozenBN"]
    shallow += ["MODEL.FPN.NORM", "", "MODEL.ACFPN.CEM.DILATIONS", [2], "MODEL.DEVICE", device]
    eager = randomise(build_model(tiny_config(*shallow, *pairs)))
    compiled = build_model(tiny_config(*shallow, *pairs, "MODEL.COMPILE", True))
    compiled.load_state_dict(eager.state_dict())
    assert list(compiled.state_dict()) == list(eager.state_dict())
    return compiled, eager


def assert_same_levels(compiled, eager, training):
    for size in [(256, 256), (192, 320), (352, 160)]:
        batch, results = [{"image": 255 * torch.rand(3, *size)}] * 2, []
        for model in (compiled.train(training), eager.train(training)):
            backbone, images = model.backbone, model.preprocess_image(batch).tensor
            with torch.set_grad_enabled(training):
                out = torch.cat([x.flatten() for x in backbone(images).values()])
            results.append([out])
            if training:
                results[-1] += torch.autograd.grad(out.square().mean(), [*backbone.parameters()])
        for actual, expected in zip(*results, strict=True):
            assert (actual - expected).norm() <= 0.02 * expected.norm() + 1e-6


@pytest.mark.parametrize("speed_ups", ["auto", pytest.param(CUDAS_METHODS, marks=pytest.mark.slow)])
def test_the_backbone_compiles_as_one_graph_for_every_size(speed_ups, device, monkeypatch):
    counter, real = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, options, **k: real(*a, **k, backend=counter))
    assert_same_levels(*compiled_and_eager(device, "MODEL.SPEED_UPS", speed_ups), training=True)
    assert counter.frame_count == 1
    assert "acfpn.mean_sigmoid" in counter.graphs[0].code


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_the_real_compiler_gives_the_same_levels(training, device):
    counters = torch._dynamo.utils.counters
    counters.clear()
    assert_same_levels(*compiled_and_eager(device), training)
    assert counters["stats"]["unique_graphs"] == 1
