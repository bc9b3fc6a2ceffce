"""An exported file stands in for its checkpoint, on each runtime and in 8 bits."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from acfpn_cli import main
from acfpn_d2 import InputError, Predictor
from acfpn_d2.data import read_image
from acfpn_d2.export import export_onnx
from acfpn_d2.export.int8 import Quantizer
from acfpn_d2.inference.runtimes import Session

from .support import CLASSES, ROOT, CocoFile, checkpoint_of, refusal, tiny_args
from .test_export import nodes
from .test_predict import predict

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

# Facts of onnx-tensorrt's docs/operators.md, for TensorRT 10.0.
TENSORRT = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum
    DeformConv DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike
    Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GRU HardSigmoid HardSwish
    Hardmax Identity If InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax Loop LRN LSTM LpNormalization LpPool MatMul Max MaxPool Mean
    MeanVarianceNormalization Min Mish Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or Pad Pow
    PRelu QuantizeLinear Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
    RNN RoiAlign Round Scan Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin
    Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where Xor
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with a dataset, a checkpoint that names both, and its two exported files."""
    folder = tmp_path_factory.mktemp("private")
    torch.manual_seed(0)
    data = CocoFile(folder / "set").save()
    settings = {"DATASETS.TRAIN": [str(data)], "MODEL.WEIGHTS": str(folder / "start.pth")}
    checkpoint = checkpoint_of("mask_rcnn_acfpn_R50", folder, settings)
    for suffix in ("onnx", "xml"):
        main(["export", str(checkpoint), "--output", f"{folder}/m.{suffix}", "--threshold", "0.1"])
    return folder


@pytest.mark.parametrize("name", ["m.onnx", "m.xml"])
def test_a_file_predicts_and_scores_as_its_checkpoint(name, models, tmp_path):
    files, photo = (models / "model_final.pth", models / name), models / "set/images/img1.png"
    for options in ({}, {"tile": 48}, {"settings": {"INPUT.MIN_SIZE_TEST": 100}}):
        ours, theirs = (Predictor.from_checkpoint(x, threshold=0.05, **options) for x in files)
        expected, found = ours(photo), theirs(photo)
        assert theirs.class_names == CLASSES and len(found) == len(expected) > 0
        torch.testing.assert_close(found.scores, expected.scores, atol=1e-3, rtol=0)
        assert (found.pred_masks != expected.pred_masks).sum() < 0.01 * expected.pred_masks.sum()

    nothing = Predictor.from_checkpoint(files[1], threshold=1)([photo] * 2)
    assert [one.pred_masks.shape for one in nothing] == [(0, 64, 96)] * 2

    main(["predict", str(files[1]), str(photo), "--output", str(tmp_path / "p")])
    rows = json.loads((tmp_path / "p/predictions.json").read_text())
    assert len(rows) == len(
        predict(photo, "--threshold", 0.1, output=tmp_path / "q", checkpoint=files[0])
    )
    args = ["eval", files[1], models / "set/labels.json", "--compare", files[0]]
    main([*map(str, args), "--output", str(tmp_path / "e")])
    scores = json.loads((tmp_path / "e/scores.json").read_text())
    assert scores["segm"]["AP50"] == pytest.approx(scores["compared"]["segm"]["AP50"], abs=0.1)
    assert len(json.loads((tmp_path / "e/coco_instances_results.json").read_text())) > 0


def test_the_files_hold_no_path(models):
    private = models.name.encode()
    assert private in (models / "model_final.pth").read_bytes()
    for name in ("m.onnx", "m.xml", "m.bin"):
        content = (models / name).read_bytes()
        assert not any(os.fsencode(path) in content for path in (private, ROOT, sys.prefix))


def test_what_a_file_cannot_do_is_refused(models, tmp_path, capsys):
    file, photo = models / "m.onnx", models / "set/images/img1.png"
    args = ["predict", file, photo, "--output", tmp_path / "out"]
    assert "no effect" in refusal(capsys, [*args, "--set", "TEST.DETECTIONS_PER_IMAGE", 3], main)
    assert "its checkpoint" in refusal(capsys, [*args, "--attention"], main)
    assert "only predict" in refusal(capsys, ["export", file, "--output", tmp_path / "m.xml"], main)
    args = tiny_args(tmp_path / "run", models / "set/labels.json", "MODEL.WEIGHTS", file)
    assert "only predict" in refusal(capsys, args)

    with pytest.raises(InputError, match="its weights beside it"):
        Predictor.from_checkpoint(shutil.copy(models / "m.xml", tmp_path))
    (tmp_path / "m.bin").write_bytes((models / "m.bin").read_bytes()[:1000])
    (tmp_path / "cut.onnx").write_bytes(file.read_bytes()[:1000])
    for name in ("m.xml", "cut.onnx"):
        with pytest.raises(InputError, match="damaged"):
            Predictor.from_checkpoint(tmp_path / name)
    foreign = onnx.load(file)
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    with pytest.raises(InputError, match="Export its checkpoint again"):
        Predictor.from_checkpoint(tmp_path / "foreign.onnx")


def test_onnxruntime_is_given_the_gpu_that_it_offers(models, monkeypatch):
    asked, session = [], onnxruntime.InferenceSession
    offered = ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def on_the_cpu(*args, providers):
        asked.append(providers)
        return session(*args, providers=offered[1:])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: offered)
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    for device in (None, "cuda:1", "cpu"):
        Predictor.from_checkpoint(models / "m.onnx", device=device)
    assert [providers[0] for providers in asked] == [
        (offered[0], {"device_id": 0}),
        (offered[0], {"device_id": 1}),
        offered[1],
    ]


def test_openvino_runs_without_its_telemetry(models, tmp_path):
    """A stand-in for that package notes its import, as it does for OpenVINO alone."""
    (tmp_path / "openvino_telemetry.py").write_text("print('REPORTED'); raise ImportError")
    args = ["predict", models / "m.xml", models / "set/images", "--output", tmp_path / "out"]
    for command, reports in ((["-c", "import openvino"], True), (["-m", "acfpn_d2", *args], False)):
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, check=True, capture_output=True, text=True
        )
        assert ("REPORTED" in done.stdout) == reports
    assert not [x for x in ROOT.glob("acfpn_*/**/*.py") if "import openvino" in x.read_text()]


def test_onnxruntime_runs_without_its_telemetry(models, tmp_path):
    """That keeps an identifier and a queue of events under the home folder."""
    (home := tmp_path / "home").mkdir()
    args = ["predict", models / "m.onnx", models / "set/images", "--output", tmp_path / "out"]
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    subprocess.run([sys.executable, "-m", "acfpn_d2", *args], env=kept | {"HOME": home}, check=True)
    assert not list(home.rglob("*onnxruntime*"))


def test_the_graph_for_tensorrt_keeps_to_its_table(models, tmp_path):
    options = {"tensorrt": True, "int8": models / "set", "max_ap_loss": 100, "threshold": 0.1}
    export_onnx(models / "model_final.pth", file := tmp_path / "m.onnx", **options)
    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    stored = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    types = {one.type.tensor_type.elem_type for one in graph.value_info}
    assert onnx.TensorProto.UINT8 not in types and onnx.TensorProto.INT8 in types
    stored |= {node.output[0]: None for node in nodes(graph) if node.op_type == "Constant"}
    for node in nodes(graph):
        given = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
        assert node.op_type in set(TENSORRT.split())
        if node.op_type == "Resize":
            assert given["mode"] in (b"nearest", b"linear") and not given.get("antialias")
        if node.op_type.endswith("uantizeLinear"):
            assert stored[node.input[2]].dtype == np.int8 and not stored[node.input[2]].any()
        if node.op_type.startswith(("Reduce", "Squeeze", "Unsqueeze")):
            assert set(node.input[1:]) <= stored.keys()
    assert len(Predictor.from_checkpoint(file)(np.zeros((100, 150, 3), np.uint8))) > 0


@pytest.mark.parametrize("name", ["m.onnx", "m.xml"])
def test_8_bits_stay_near_and_spare_what_must_be_precise(name, models, tmp_path, capsys):
    args = ["export", models / "model_final.pth", "--output", tmp_path / name, "--threshold", 0.1]
    main([*map(str, args), "--int8", str(models / "set"), "--max-ap-loss", "100"])
    assert re.search(r"(?s)Mask AP.*speed.*checkpoint.*8 bits", capsys.readouterr().out)
    image = read_image(models / "set/images/img1.png").copy()
    exact, rounded = (
        Session(folder / name, also=["p3"])(image, 0.1, (64, 96))["p3"]
        for folder in (models, tmp_path)
    )
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.2  # random offsets magnify it


def test_offsets_gates_and_last_layers_keep_their_floats(models):
    layers = " ".join(
        one.name for one in Quantizer(onnx.load(models / "m.onnx"), "openvino").layers
    )
    assert "res4" in layers and "box_head" in layers
    assert not any(part in layers for part in ("offset", "cxam", "cnam", "predictor", "deltas"))


def test_8_bits_that_lose_too_much_leave_no_file(models, tmp_path, monkeypatch):
    """The labels are the checkpoint's own detections, and the calibration is far too narrow."""
    checkpoint, measure = models / "model_final.pth", Quantizer.measure
    predict(models / "set/images", "--threshold", 0.1, output=tmp_path / "p", checkpoint=checkpoint)

    labels = json.loads((file := tmp_path / "p/labels.json").read_text())
    labels["annotations"] = [one | {"segmentation": []} for one in labels["annotations"]]
    file.write_text(json.dumps(labels))

    def narrow(*args):
        return {name: x._replace(high=x.high / 50) for name, x in measure(*args).items()}

    monkeypatch.setattr(Quantizer, "measure", narrow)
    for data, cause in ((file, "lose"), (models / "set/images", "miss")):
        with pytest.raises(InputError, match=f"8 bits {cause} .* --max-ap-loss"):
            export_onnx(checkpoint, tmp_path / "out/m.onnx", int8=data, threshold=0.1)
        assert list((tmp_path / "out").iterdir()) == []
