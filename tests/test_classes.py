"""A trained model keeps each class that it knows by name, and says truly what starts fresh."""

import re

import pytest
import torch
from detectron2.modeling import build_model
from hypothesis import given
from hypothesis import strategies as st

from acfpn_cli import train_main
from acfpn_d2 import Predictor
from acfpn_d2.checkpoint import load_for_training, read_weights
from acfpn_d2.config import assign
from acfpn_d2.data import Classes
from acfpn_d2.data.samples import training_records
from acfpn_d2.modeling.detectors import head_key
from acfpn_d2.modeling.fit import Fit

from .support import CLASSES, CocoFile, checkpoint_of, config_for, load, tiny_args

EVERYTHING = {"TEST.DETECTIONS_PER_IMAGE": 10_000}


def by_class(predictor, image, name):
    found = predictor(image)
    return found[found.pred_classes == predictor.class_names.index(name)]


def with_classes(checkpoint, names):
    """The predictor of a model that starts from the checkpoint, before any step."""
    cfg, classes = Predictor.from_checkpoint(checkpoint, device="cpu").cfg, Classes(tuple(names))
    assign(cfg, {head_key(cfg, "NUM_CLASSES"): len(names), "MODEL.CLASS_NAMES": names})
    load_for_training(model := build_model(cfg), read_weights(str(checkpoint)), classes)
    return Predictor(cfg, model, classes)


@pytest.mark.parametrize("name", ["mask_rcnn", "cascade_mask_rcnn", "mask_panet", "retinanet"])
def test_added_classes_leave_the_others_detections_as_they_were(name, coco, tmp_path):
    settings = {**EVERYTHING, "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 100_000}
    checkpoint = checkpoint_of(f"{name}_acfpn_R50", tmp_path, settings)
    before = Predictor.from_checkpoint(checkpoint, device="cpu")
    after = with_classes(checkpoint, ["ring", "kite", "wedge", "dot", "block"])
    for one in CLASSES:
        old, new = (by_class(predictor, coco.image(1), one)[:1] for predictor in (before, after))
        torch.testing.assert_close(new.scores, old.scores, rtol=0.011, atol=0)
        torch.testing.assert_close(new.pred_boxes.tensor, old.pred_boxes.tensor)
        assert "mask" not in name or torch.equal(new.pred_masks, old.pred_masks)
    if name != "retinanet":
        assert by_class(after, coco.image(1), "ring").scores.max() < 0.01


@pytest.mark.parametrize("names", [["kite"], ["kite", "ring", "wedge"], ["a", "b", "c"]], ids=str)
@pytest.mark.parametrize("agnostic", [False, True])
def test_no_class_gets_the_rows_of_another(names, agnostic, tmp_path):
    settings = {"MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": agnostic}
    settings["MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG"] = agnostic
    checkpoint = checkpoint_of("mask_rcnn_acfpn_R50", tmp_path, settings)
    old, new = load(checkpoint)["model"], with_classes(checkpoint, names).model.state_dict()
    for layer in ("box_predictor.cls_score", "box_predictor.bbox_pred", "mask_head.predictor"):
        old_rows, new_rows = (state[f"roi_heads.{layer}.weight"] for state in (old, new))
        if agnostic and "cls" not in layer:
            assert torch.equal(old_rows, new_rows)
            continue
        old_rows, new_rows = (
            rows.split(4 if "bbox" in layer else 1) for rows in (old_rows, new_rows)
        )
        for name, rows in zip(names, new_rows, strict=False):
            sources = [c for c, own in zip(CLASSES, old_rows, strict=False) if own.equal(rows)]
            assert sources == ([name] if name in CLASSES else [])


def test_the_command_keeps_the_rows_and_says_what_is_new(finished_run, coco, tmp_path, capsys):
    coco.categories.insert(0, {"id": 0, "name": "ring"})
    start = finished_run[0] / "model_final.pth"
    train_main(tiny_args(tmp_path, coco.save(), "MODEL.WEIGHTS", start, "SOLVER.BASE_LR", 1e-9))
    output = capsys.readouterr().out
    assert "start anew: 'ring'" in output and "fresh:" not in output
    trained, key = load(tmp_path / "model_final.pth"), "roi_heads.box_predictor.cls_score.weight"
    assert (trained["class_names"], trained["class_ids"]) == (["ring", *CLASSES], [0, 1, 2, 3])
    torch.testing.assert_close(trained["model"][key][1:], load(start)["model"][key])


def test_only_the_layers_that_are_fresh_are_called_so(finished_run, coco, tmp_path, capsys):
    for category in coco.categories:
        category["name"] += "s"
    pairs = ["MODEL.WEIGHTS", finished_run[0] / "model_final.pth", "MODEL.ROI_BOX_HEAD.NUM_FC", 2]
    train_main(tiny_args(tmp_path, coco.save(), *pairs, "MODEL.ROI_MASK_HEAD.NUM_CONV", 1))
    output = capsys.readouterr().out
    fresh = "roi_heads.box_head.fc2, roi_heads.box_predictor, roi_heads.mask_head.predictor"
    assert f"  fresh: {fresh}\n" in output
    assert "  unused: roi_heads.mask_head.mask_fcn2\n" in output


tensor_names = st.lists(st.sampled_from(["a", "b1", "b2", "0", "1"]), min_size=1, max_size=3)
states = st.dictionaries(
    tensor_names.map(lambda path: ".".join([*path, "weight"])), st.integers(1, 2)
)


@given(states, states)
def test_each_line_of_the_summary_covers_its_tensors_and_no_others(own, given):
    summary = Fit.of(*({k: torch.ones(n) for k, n in s.items()} for s in (own, given))).summary()

    def covered(line, keys):
        patterns = [re.escape(name + ".").replace(r"\#", r"\d+") for name in summary[line]]
        return {key for key in keys if any(re.match(pattern, key + ".") for pattern in patterns)}

    loaded = {key for key in own if given.get(key) == own[key]}
    assert covered("loaded", own) == loaded
    assert covered("fresh", own) == own.keys() - loaded
    assert covered("unused", given) == given.keys() - own.keys()


def test_training_sets_are_joined_by_name(coco, tmp_path):
    other = CocoFile(tmp_path / "other")
    for category, name in zip(other.categories, ["kite", "ring", "wedge"], strict=True):
        category["name"] = name
    cfg = config_for(coco.save(), tmp_path, "MODEL.ROI_HEADS.NUM_CLASSES", 4, val=other.save())
    cfg.DATASETS.TRAIN = ("tests_train", "tests_val")
    indices = [
        one["category_id"] for image in training_records(cfg) for one in image["annotations"]
    ]
    assert indices == [0, 1, 2] * 4 + [2, 3, 0] * 4
