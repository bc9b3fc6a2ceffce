"""Training with no config, and the settings that follow the data."""

import copy

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.modeling import build_model
from detectron2.structures import BoxMode
from detectron2.utils.events import EventStorage

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor, get_config, register_coco
from acfpn_d2.config import Draft, assign, flatten
from acfpn_d2.data import Mapper
from acfpn_d2.data.catalog import unregister
from acfpn_d2.training import choice
from acfpn_d2.training.optimizer import build_optimizer
from acfpn_d2.training.plan import resolve
from acfpn_d2.training.request import Request

from .support import CocoFile, config_for, load, narrowed, refusal, scores, tiny_config

OFFLINE = {"MODEL.WEIGHTS": "", "MODEL.DEVICE": "cpu"}
ANCHORS = "MODEL.ANCHOR_GENERATOR.SIZES"


@pytest.fixture
def fitted(tmp_path):
    """The settings for images of 1000x750 with ``count`` objects of each of the ``boxes``."""

    def fit(boxes, count=1, images=20, config="", typed=None):
        objects = [
            {"bbox": [0, 0, *box], "bbox_mode": BoxMode.XYWH_ABS, "category_id": kind}
            for kind, box in enumerate(boxes)
            for _ in range(np.broadcast_to(count, len(boxes))[kind])
        ]
        image = {"width": 1000, "height": 750, "annotations": objects}
        records = [{**image, "file_name": f"{n}.png", "image_id": n} for n in range(images)]
        unregister("drawn")
        DatasetCatalog.register("drawn", lambda: records)
        MetadataCatalog.get("drawn").thing_classes = [f"c{kind}" for kind in range(len(boxes))]
        given = {**OFFLINE, "DATASETS.TRAIN": ["drawn"], "OUTPUT_DIR": tmp_path, **(typed or {})}
        return flatten(resolve(Request(config, given)).cfg)

    return fit


@pytest.mark.parametrize(
    ("side", "size", "finest"), [(300, 256, "p3"), (22, 480, "p3"), (8, 768, "p2")]
)
def test_the_size_and_the_levels_follow_the_objects(fitted, side, size, finest):
    values = fitted([(side, side)])
    assert (values["INPUT.MIN_SIZE_TRAIN"], values["INPUT.MIN_SIZE_TEST"]) == ([size], size)
    assert values["MODEL.RPN.IN_FEATURES"][0] == values["MODEL.ROI_HEADS.IN_FEATURES"][0] == finest
    assert len(values[ANCHORS]) == len(values["MODEL.RPN.IN_FEATURES"])
    assert any(0.6 < anchor / (side * size / 750) < 1.6 for (anchor,) in values[ANCHORS])


def test_a_rare_class_of_small_objects_counts(fitted):
    assert fitted([(300, 300), (22, 22)], count=[9, 1])["INPUT.MIN_SIZE_TEST"] == 480


def test_the_shapes_the_samples_and_the_length_follow_the_data(fitted):
    sparse, crowded = fitted([(300, 50)]), fitted([(50, 50)], count=90, images=400)
    assert sparse["MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"][0][0] == pytest.approx(1 / 6, abs=0.01)
    regions = "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE"
    assert (sparse[regions], crowded[regions]) == (64, 512)
    assert crowded["MODEL.RPN.POST_NMS_TOPK_TEST"] == 360
    assert (sparse["SOLVER.MAX_ITER"], crowded["SOLVER.MAX_ITER"]) == (670, 3000)


@pytest.mark.parametrize(
    ("typed", "follows"),
    [
        ({"INPUT.MIN_SIZE_TEST": 416}, {"INPUT.MIN_SIZE_TRAIN": [416]}),
        ({"INPUT.MIN_SIZE_TRAIN": [900, 960]}, {"INPUT.MAX_SIZE_TEST": 1600}),
        (
            {ANCHORS: [[8], [16], [32], [64], [99]]},
            {"MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"]},
        ),
        (
            {"MODEL.FPN.IN_FEATURES": ["res4", "res5"]},
            {"MODEL.RPN.IN_FEATURES": ["p4", "p5", "p6"]},
        ),
        ({"SOLVER.MAX_ITER": 40}, {"SOLVER.WARMUP_ITERS": 4}),
        ({"SOLVER.IMS_PER_BATCH": 8}, {"SOLVER.BASE_LR": 0.0008, "SOLVER.MAX_ITER": 168}),
        ({"MODEL.RESNETS.DEPTH": 34}, {"MODEL.TIMM.NAME": "", "MODEL.RESNETS.NORM": "BN"}),
    ],
)
def test_a_typed_key_holds_and_the_rest_follows_it(fitted, typed, follows):
    values = fitted([(300, 300)], typed=typed)
    assert {key: values[key] for key in (*typed, *follows)} == {**typed, **follows}


def test_a_programs_config_is_fitted_where_it_is_unchanged(fitted):
    cfg = get_config("finetune/faster_rcnn_small")
    by_name = fitted([(22, 22)], config="finetune/faster_rcnn_small")
    assert fitted([(22, 22)], config=cfg) == by_name
    cfg.SOLVER.MAX_ITER, cfg.INPUT.MIN_SIZE_TEST = 1234, 800
    changed = fitted([(22, 22)], config=cfg)
    assert (changed["SOLVER.MAX_ITER"], changed["INPUT.MIN_SIZE_TRAIN"]) == (1234, [800])


def test_the_papers_configs_keep_the_papers_recipe(fitted):
    values = fitted([(22, 22)], config="faster_rcnn_acfpn_R50", typed={"DATASETS.TEST": []})
    assert (values["INPUT.MIN_SIZE_TRAIN"], values[ANCHORS][0]) == ([800], [32])
    assert (values["SOLVER.OPTIMIZER"], values["INPUT.ZOOM"]) == ("SGD", [1, 1])


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"INPUT.ZOOM": [2, 1]}, "two rising factors"),
        ({"SOLVER.OPTIMIZER": "Lion"}, "SGD or AdamW"),
        ({"MODEL.TIMM.NAME": "resnet18", "MODEL.RESNETS.DEPTH": 34}, "would have no effect"),
    ],
)
def test_bad_settings_are_named(fitted, typed, cause):
    with pytest.raises(InputError, match=cause):
        fitted([(300, 300)], typed=typed)


@pytest.mark.parametrize(
    ("gpu", "timm", "typed", "weights"),
    [
        (True, True, {}, "new_baselines"),
        (True, True, {"MODEL.DEVICE": "cpu"}, "timm://"),
        (True, True, {"MODEL.TIMM.NAME": "resnet18"}, "timm://"),
        (False, True, {}, "timm://"),
        (False, False, {}, "resnet18"),
    ],
)
def test_the_model_follows_the_device(monkeypatch, gpu, timm, typed, weights):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(choice, "find_spec", lambda name: timm)
    choice.choose_model(draft := Draft(), typed)
    assert weights in draft.cfg.MODEL.WEIGHTS


@pytest.mark.parametrize(("minutes", "network"), [(0.3, "pico"), (0.5, "tiny"), (0, "tiny")])
def test_a_short_budget_gets_a_lighter_network(coco, minutes, network):
    register_coco("six_images", coco.save())
    draft = Draft("finetune/mask_rcnn_timm")
    draft.put_typed({"MODEL.DEVICE": "cpu", "SOLVER.MINUTES": minutes})
    draft.put_typed({"DATASETS.TRAIN": ["six_images"]})
    choice.choose_network(draft)
    assert network in draft.cfg.MODEL.TIMM.NAME


def test_the_task_follows_the_labels(coco, tmp_path, warnings_logged):
    def has_masks(train, val, **typed):
        data = {"DATASETS.TRAIN": [str(train)], "DATASETS.TEST": [str(val)]}
        given = {**OFFLINE, **data, "OUTPUT_DIR": tmp_path, **typed}
        return resolve(Request("", given)).cfg.MODEL.MASK_ON

    other = CocoFile(tmp_path / "other", count=8)
    whole = other.save()
    assert has_masks(whole, whole)
    assert not has_masks(whole, whole, **{"MODEL.MASK_ON": False})
    coco.annotations[0]["segmentation"] = []
    part = coco.save()
    assert not has_masks(whole, part)
    assert warnings_logged("boxes alone, as 1 of the 12 objects")
    with pytest.raises(InputError, match="no segmentation"):
        has_masks(part, part, **{"MODEL.MASK_ON": True})
    coco.annotations = [one for one in coco.annotations if one["category_id"] == 2]  # the blocks
    assert not has_masks(coco.save(), whole)


def test_one_command_trains_and_its_config_repeats_it(coco, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = ["--train-data", str(coco.save()), "--val-data", str(coco.save())]
    small = ["MODEL.TIMM.NAME", "test_convnext", "MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu"]
    small += ["MODEL.ROI_BOX_HEAD.FC_DIM", "32", "MODEL.ROI_MASK_HEAD.CONV_DIM", "8"]
    train_main([*data, *small, "SOLVER.MAX_ITER", "5", "SEED", "1"])
    said = capsys.readouterr().out
    for line in ("mask_rcnn_timm", "boxes and masks", "MIN_SIZE_TEST 128", "Step 1:", "s left"):
        assert line in said
    assert "segm" in scores(tmp_path / "output")

    train_main(["--config-file", "output/config.yaml", "OUTPUT_DIR", "again"])
    first, again = (load(f"{run}/model_final.pth")["model"] for run in ("output", "again"))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    train_main(["--resume", "SOLVER.MAX_ITER", "6"])
    assert "after step 5 of 6" in capsys.readouterr().out
    main(["predict", "output/model_final.pth", str(coco.image(1)), "--output", "found"])
    assert Predictor.from_checkpoint("output/model_final.pth").cfg.MODEL.PRECISION == "float32"

    # Trained heads keep their anchors and their network, whatever the new data's objects are.
    typed = {"MODEL.WEIGHTS": "output/model_final.pth", "INPUT.MIN_SIZE_TEST": 32}
    typed |= {"DATASETS.TRAIN": [data[1]]}
    later = resolve(Request("finetune/mask_rcnn_timm", typed)).cfg.MODEL
    earlier = Draft("output/config.yaml").cfg.MODEL
    assert (later.ANCHOR_GENERATOR, later.TIMM) == (earlier.ANCHOR_GENERATOR, earlier.TIMM)


def test_weights_of_an_unknown_network_need_a_config(coco, tmp_path, capsys):
    torch.save({"weight": torch.ones(1)}, file := tmp_path / "some.pth")
    assert "holds no config" in refusal(
        capsys, ["--train-data", coco.save(), "MODEL.WEIGHTS", file]
    )


def test_the_mask_head_trains_on_few_regions_and_only_on_objects(coco, tmp_path):
    cfg = narrowed("finetune/mask_rcnn_small.yaml")
    cfg.MODEL.ROI_MASK_HEAD.BATCH_SIZE_PER_IMAGE = 1
    mapper = Mapper(config_for(coco.save(), tmp_path), is_train=True)
    batch, seen = [mapper(record) for record in DatasetCatalog.get("tests_train")[:2]], []
    model = build_model(cfg)
    model.roi_heads.mask_head.register_forward_pre_hook(lambda _, given: seen.extend(given[1]))
    with EventStorage():
        model(batch)
    assert [len(one) for one in seen] == [1, 1]
    assert all(one.gt_classes < 3 for one in seen)


def test_the_optimizer_is_adamw_with_a_slower_backbone_and_one_norm():
    cfg = tiny_config()
    assign(cfg, flatten(get_config("finetune/mask_rcnn_small").SOLVER, "SOLVER."))
    model = build_model(cfg)
    twin = copy.deepcopy(model)
    groups = [
        {
            "params": [parameter],
            "lr": 4e-4 * (0.3 if ".bottom_up." in name else 1),
            "weight_decay": 0.05 if parameter.ndim > 1 else 0,
        }
        for name, parameter in twin.named_parameters()
    ]
    ours, plain = build_optimizer(cfg, model), torch.optim.AdamW(groups)
    for scale in (1e-4, 10):
        for one, other in zip(model.parameters(), twin.parameters(), strict=True):
            one.grad = scale * torch.randn_like(one)
            other.grad = one.grad.clone()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1)
        ours.step(), plain.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-7)
