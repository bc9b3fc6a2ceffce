import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.modeling import build_backbone
from PIL import Image

from acfpn_cli import main
from acfpn_d2 import InputError, Predictor
from acfpn_d2.export import export_onnx, graph

from .support import CLASSES, ROOT, checkpoint_of, narrowed, randomise, refusal

STORED = ROOT / "tests/stored/format_1/model_final.pth"
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def nodes(body):
    for node in body.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def test_the_file_is_standard_and_equals_the_predictor_at_any_size(coco, tmp_path):
    main(
        ["export", str(STORED), "--output", str(file := tmp_path / "m.onnx"), "--threshold", "0.1"]
    )
    model = onnx.load(file)
    assert {node.domain for node in nodes(model.graph)} == {""}
    assert not {"Loop", "Scan"} & {node.op_type for node in nodes(model.graph)}
    session = onnxruntime.InferenceSession(file)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["class_names"], metadata["score_threshold"]) == (CLASSES, 0.1)
    assert metadata["preprocessing"]["in_graph"]["short_side"] == 64
    assert [one.shape for one in session.get_inputs()] == [["height", "width", 3]]

    predictor = Predictor.from_checkpoint(STORED, threshold=0.1, device="cpu")
    for size in [(96, 64), (128, 256), (640, 128)]:
        image = np.array(Image.open(coco.image(2)).resize(size))
        boxes, scores, classes, masks = session.run(None, {"image": image})
        expected = predictor(image)
        assert len(expected) > 0 and masks.shape == (len(expected), 28, 28)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(boxes, expected.pred_boxes.tensor, atol=0.05)
        assert classes.tolist() == expected.pred_classes.tolist()


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("cascade_mask_rcnn_acfpn_R50", {"INPUT.FORMAT": "RGB", "INPUT.MAX_SIZE_TEST": 80}),
        ("ablations/max_pooling_R50", {}),
        ("faster_rcnn_acfpn_R50", {"MODEL.SPEED_UPS": "none"}),
        ("mask_panet_acfpn_R50", {"MODEL.ROI_BOX_HEAD.NORM": "GN"}),
        ("retinanet_acfpn_R50", {"MODEL.RETINANET.TOPK_CANDIDATES_TEST": 400}),
        ("baselines/mask_rcnn_fpn_R50", {"MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True}),
    ],
)
def test_each_detector_exports_and_may_find_nothing(name, pairs, tmp_path):
    """The export's own comparison lowers the threshold until there are detections."""
    checkpoint, file = checkpoint_of(name, tmp_path, pairs), tmp_path / "m.onnx"
    export_onnx(checkpoint, file, threshold=1.0, settings=pairs)
    assert not {"Loop", "If"} & {node.op_type for node in onnx.load(file).graph.node}
    image = np.zeros((50, 70, 3), np.uint8)
    outputs = onnxruntime.InferenceSession(file).run(None, {"image": image})
    assert [len(x) for x in outputs] == [0] * (4 if "mask" in name else 3)


@pytest.mark.parametrize("fault", ["features", "regions", "masks"])
def test_a_wrong_graph_leaves_no_file(fault, tmp_path, monkeypatch):
    regions, masks, lower = graph._regions, graph._masks, graph.set_threshold
    faults = {
        "features": (
            "set_threshold",
            lambda m, t: (lower(m, t), m.backbone.context_gain.fill_(0.9)),
        ),
        # Half a cell of P2, as RoiAlign is off by below opset 16.
        "regions": ("_regions", lambda b: regions(b) + torch.tensor([0.0, 2, 2, 2, 2])),
        "masks": ("_masks", lambda *args: masks(*args).transpose(1, 2)),
    }
    monkeypatch.setattr(graph, *faults[fault])
    with pytest.raises(InputError, match="disagrees"):
        export_onnx(STORED, tmp_path / "m.onnx", threshold=1.0)
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_be_exported_is_refused(tmp_path, capsys):
    args = ["export", STORED, "--output", file := tmp_path / "m.onnx"]
    reduced = ["--set", "MODEL.PRECISION", "bfloat16"]
    assert "MODEL.PRECISION" in refusal(capsys, [*args, *reduced], main)
    file.touch()
    assert "exists" in refusal(capsys, args, main)


@pytest.mark.parametrize("name", ["keypoint_rcnn_acfpn_R50", "finetune/mask_rcnn_timm"])
def test_keypoints_and_timms_networks_export_to_openvino(name, coco, tmp_path):
    checkpoint, file = checkpoint_of(name, tmp_path), tmp_path / "m.xml"
    export_onnx(checkpoint, file)
    expected, found = (Predictor.from_checkpoint(x)(coco.image(1)) for x in (checkpoint, file))
    assert found.get_fields().keys() == expected.get_fields().keys() and len(found) > 0
    torch.testing.assert_close(found.scores[:5], expected.scores[:5], atol=1e-3, rtol=0)
    if found.has("pred_keypoints"):
        near = (found.pred_keypoints - expected.pred_keypoints).abs() < 0.1
        assert near.float().mean() > 0.95


def with_torch_export(backbone, images):
    sides = {
        axis: 32 * torch.export.Dim(name, min=3, max=128) for axis, name in ((2, "h"), (3, "w"))
    }
    program = torch.export.export(backbone, (images,), dynamic_shapes=(sides,), strict=False)
    assert "acfpn" not in program.graph_module.code
    return program.module()


@pytest.mark.parametrize(
    "record",
    [with_torch_export, lambda *args: torch.jit.trace(*args, strict=False)],
    ids=["export", "trace"],
)
def test_a_recorded_backbone_is_right_at_other_sizes(record):
    cfg = narrowed("mask_rcnn_acfpn_R50.yaml")
    cfg.MODEL.ACFPN.CEM.DILATIONS = [1, 6]
    backbone = randomise(build_backbone(cfg)).eval()
    with torch.no_grad():
        recorded = record(backbone, torch.randn(1, 3, 128, 160))
        for size in [(224, 96), (640, 672)]:  # the gate takes the second in two blocks
            images = torch.randn(1, 3, *size)
            for actual, expected in zip(
                *(f(images).values() for f in (recorded, backbone)), strict=True
            ):
                assert (actual - expected).norm() < 1e-3 * expected.norm()
