"""What crowded and large images get in place of detectron2's way gives the same results."""

import copy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, transforms
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import RetinaNet, build_model
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances, pairwise_iou
from hypothesis import given
from hypothesis import strategies as st

from acfpn_d2 import InputError, Predictor, Trainer
from acfpn_d2.data import Mapper, read_dataset
from acfpn_d2.inference import Detections
from acfpn_d2.modeling.fast import matching

from .support import CocoFile, config_for, narrowed, tiny_config
from .test_data_forms import compressed
from .test_predict import STORED


def random_boxes(count):
    """On a coarse grid, so that overlaps tie."""
    corners = torch.randint(12, (count, 2)) * 4.0
    return Boxes(torch.cat([corners, corners + torch.randint(1, 5, (count, 2)) * 4], dim=1))


@given(st.integers(0, 9), st.integers(1, 700), st.booleans(), st.integers(0, 999))
def test_matching_in_blocks_is_detectron2s(objects, anchors, low_quality, seed):
    torch.manual_seed(seed)
    matcher = Matcher([0.3, 0.7], [0, -1, 1], low_quality)
    objects, anchors = random_boxes(objects), random_boxes(anchors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matching, "_PAIRS_IN_CACHE", 20)
        actual = matching.match(matcher, objects, anchors)
    torch.testing.assert_close(actual, matcher(pairwise_iou(objects, anchors)))


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet"])
def test_a_detector_labels_a_crowded_image_as_the_stock_one_does(name, monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 50)
    model, anchors = build_model(narrowed(f"{name}_acfpn_R50.yaml")), [random_boxes(300)]
    truths = [
        Instances((64, 64), gt_boxes=random_boxes(n), gt_classes=torch.arange(n)) for n in (9, 0)
    ]
    owner, stock, method = model, RetinaNet, "label_anchors"
    if name != "retinanet":
        owner, stock, method = model.proposal_generator, RPN, "label_and_sample_anchors"
    results = []
    for kind in (type(owner), stock):
        torch.manual_seed(0)
        results.append(getattr(kind, method)(owner, anchors, truths))
    torch.testing.assert_close(*results)
    assert matching.is_crowded(anchors, truths)


@pytest.fixture(scope="module")
def mixed_record(tmp_path_factory):
    """Two RLE masks, one at the image's corner, and a polygon."""
    coco = CocoFile(tmp_path_factory.mktemp("mixed"), count=1)
    coco.add_object(1, 1, [76, 50, 20, 14])
    for one in coco.annotations[::2]:
        one["segmentation"] = compressed(one["segmentation"])
    return read_dataset(coco.save()).records()[0]


@given(st.integers(20, 200), st.booleans(), st.integers(0, 999))
def test_local_masks_give_what_whole_ones_do(mixed_record, side, crop, seed):
    steps = [transforms.RandomCrop("relative_range", (0.5, 0.5))] if crop else []
    steps += [transforms.ResizeShortestEdge(side), transforms.RandomFlip()]
    steps += [transforms.RandomFlip(horizontal=False, vertical=True)]
    options = {"augmentations": steps, "image_format": "BGR", "use_instance_mask": True}
    found = []
    for kind, form in ((Mapper, "polygon"), (Mapper, "bitmask"), (DatasetMapper, "bitmask")):
        np.random.seed(seed)
        mapper = kind(True, **options, instance_mask_format=form, recompute_boxes=crop)
        found.append(mapper(copy.deepcopy(mixed_record))["instances"])
    local, whole, stock = found
    assert torch.equal(local.gt_boxes.tensor, stock.gt_boxes.tensor)
    assert torch.equal(whole.gt_masks.tensor, stock.gt_masks.tensor)
    torch.manual_seed(seed)
    picked = torch.arange(len(stock)).repeat(3)
    boxes = stock.gt_boxes.tensor[picked] + 3 * torch.randn(len(picked), 4).sort(dim=1).values
    actual, expected = (one[picked].gt_masks.crop_and_resize(boxes, 28) for one in (local, stock))
    assert (actual != expected).sum() <= 2  # a sample of exactly one half may round either way


def test_with_little_shared_memory_a_worker_sends_the_same_samples(coco, tmp_path, monkeypatch):
    cfg = config_for(coco.save(), tmp_path, "DATALOADER.NUM_WORKERS", 1)
    images = []
    for free in (2**40, 2**26):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        images.append(
            [sample["image"] for (sample,) in Trainer.build_test_loader(cfg, "tests_val")]
        )
    torch.testing.assert_close(*images)
    assert len(images[1]) == len(DatasetCatalog.get("tests_val"))
    assert not any(image.is_shared() for image in images[1])


def test_masks_that_cannot_fit_are_refused_and_the_way_that_does_is_named(coco, monkeypatch):
    predictor = Predictor.from_checkpoint(STORED)
    expected = predictor(coco.image(1)).scores.tolist()
    monkeypatch.setattr("acfpn_d2.inference.predictor.memory_bytes", lambda: 96 * 64)
    with pytest.raises(InputError, match="coco_results"):
        predictor(coco.image(1))
    assert [row["score"] for row in predictor.coco_results(coco.image(1))] == expected


def test_an_input_above_the_limit_is_refused_at_once(coco):
    with pytest.raises(InputError, match="32,000,000"):
        Predictor.from_checkpoint(STORED, settings={"INPUT.MIN_SIZE_TEST": 30000})(coco.image(1))
    with pytest.raises(InputError, match="32,000,000"):
        build_model(tiny_config()).backbone(torch.zeros(1).expand(1, 3, 10000, 10000))


@given(size=st.tuples(st.integers(1, 40), st.integers(1, 40)), seed=st.integers(0, 999))
def test_masks_that_are_pasted_over_their_boxes_are_detectron2s(size, seed):
    torch.manual_seed(seed)
    limits = torch.tensor(size[::-1])
    corners = ((torch.rand(6, 2, 2) * 1.6 - 0.3) * limits).sort(dim=1).values
    boxes = corners.clamp(min=0).minimum(limits).flatten(1)
    masks = torch.rand(6, 4, 4) + torch.linspace(-1, 1, 6)[:, None, None]
    found = Detections(size, boxes, torch.rand(6), torch.zeros(6, dtype=torch.long), masks)
    found = found[Boxes(boxes).nonempty()]
    assert list(found.rows(1)) == instances_to_coco_json(found.instances(), 1)
