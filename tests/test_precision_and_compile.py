import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from torch._dynamo.testing import CompileCounterWithBackend

from acfpn_cli import train_main
from acfpn_d2 import InputError
from acfpn_d2.data import Mapper
from acfpn_d2.modeling.precision import reduced_dtype

from .support import config_for, load, narrowed, randomise, refusal, tiny_args, tiny_config


@pytest.mark.parametrize("name", ["cascade_mask_rcnn", "mask_panet", "retinanet", "keypoint_rcnn"])
def test_bfloat16_computes_in_it_and_answers_in_float32(name, coco, tmp_path, device):
    cfg = narrowed(f"{name}_acfpn_R50.yaml")
    cfg.MODEL.DEVICE, cfg.MODEL.PRECISION = device, "bfloat16"
    model, seen = build_model(cfg), []
    model.backbone.register_forward_hook(lambda _, __, out: seen.append(out["p3"].dtype))
    mapper = Mapper(config_for(coco.save(), tmp_path), is_train=True)
    batch = [mapper(record) for record in DatasetCatalog.get("tests_train")[:2]]
    with torch.no_grad():
        found = model.eval()(batch[:1])[0]["instances"]
    assert found.scores.dtype == found.pred_boxes.tensor.dtype == torch.float32
    if not cfg.MODEL.KEYPOINT_ON:
        with EventStorage():
            sum(model.train()(batch).values()).backward()
        assert all(p.grad.isfinite().all() and p.dtype == torch.float32 for p in model.parameters())
    assert set(seen) == {torch.bfloat16}


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, None)])
def test_reduced_never_emulates(native, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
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


def test_the_backbone_compiles_as_one_graph_for_every_size(device, monkeypatch):
    counter, real = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, options, **k: real(*a, **k, backend=counter))
    assert_same_levels(*compiled_and_eager(device), training=True)
    assert counter.frame_count == 1
    assert "acfpn.mean_sigmoid" in counter.graphs[0].code


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_the_real_compiler_gives_the_same_levels(training, device):
    counters = torch._dynamo.utils.counters
    counters.clear()
    assert_same_levels(*compiled_and_eager(device), training)
    assert counters["stats"]["unique_graphs"] == 1
