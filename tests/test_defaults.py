"""On other data than COCO, the defaults follow the data."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from PIL import Image

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor, get_config, register_coco
from acfpn_d2.config import flatten
from acfpn_d2.data import read_dataset
from acfpn_d2.data.catalog import unregister
from acfpn_d2.data.samples import training_records
from acfpn_d2.export import export_onnx
from acfpn_d2.training import Request, resolve

from .support import CocoFile, checkpoint_of, config_for, load, refusal, tiny_args

FLIP, FILTER = "INPUT.RANDOM_FLIP", "DATALOADER.FILTER_EMPTY_ANNOTATIONS"
DETECTIONS = "TEST.DETECTIONS_PER_IMAGE"


def planned(train, val=None, config="mask_rcnn_acfpn_R50", typed=None):
    data = {"DATASETS.TRAIN": [str(train)], "DATASETS.TEST": [str(val)] if val else []}
    rest = {"MODEL.WEIGHTS": "", "OUTPUT_DIR": train.parent / "run", **(typed or {})}
    return resolve(Request(config, data | rest)).cfg


def as_official_coco(coco):
    coco.categories = [{"id": c["id"], "name": c["name"]} for c in COCO_CATEGORIES if c["isthing"]]
    for image in coco.images:
        image["file_name"] = f"{image['id']:012}.jpg"
        coco.image(image["id"]).rename(coco.folder / "images" / image["file_name"])


def test_flips_are_off_wherever_one_class_could_mirror_another(coco, tmp_path):
    assert flatten(planned(coco.save()))[FLIP] == "none"
    assert flatten(planned(coco.save(), typed={FLIP: "horizontal"}))[FLIP] == "horizontal"
    (file := tmp_path / "mine.yaml").write_text("INPUT: {RANDOM_FLIP: horizontal}")
    assert flatten(planned(coco.save(), config=file))[FLIP] == "horizontal"
    coco.categories, coco.annotations = coco.categories[:1], coco.annotations[::3]
    assert flatten(planned(coco.save()))[FLIP] == "horizontal"


@pytest.mark.parametrize(("fit", "flip"), [(True, "none"), (False, "horizontal")])
def test_a_programs_config_is_fitted_where_it_has_the_default(coco, tmp_path, fit, flip):
    register_coco("tests_train", coco.save())
    cfg = get_config("mask_rcnn_acfpn_R50")
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, cfg.DATASETS.FIT_DEFAULTS = ("tests_train",), (), fit
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = "", str(tmp_path)
    assert flatten(resolve(Request(cfg)).cfg)[FLIP] == flip


def test_official_coco_keeps_the_papers_recipe_and_its_own_labels(coco):
    as_official_coco(coco)
    coco.annotations += [{**coco.annotations[0], "area": 5000} for _ in range(150)]
    values = flatten(planned(coco.save(), coco.save("val.json")))
    assert (values[FLIP], values[FILTER], values[DETECTIONS]) == ("horizontal", True, 100)
    assert [one.area for one in read_dataset(coco.save()).annotations()].count(5000) == 150


@pytest.mark.parametrize("crop", [False, True])
def test_empty_images_are_trained_on_but_not_those_that_only_look_empty(coco, tmp_path, crop):
    del coco.annotations[4:]
    coco.annotations[2]["iscrowd"] = coco.annotations[3]["iscrowd"] = 1
    assert [one["image_id"] for one in training_records(planned(coco.save()))] == [1, 3, 4, 5, 6]
    train_main(tiny_args(tmp_path, coco.save(), "INPUT.CROP.ENABLED", crop, flags=["--epochs", 2]))
    assert load(tmp_path / "model_final.pth")["iteration"] + 1 == 5


def test_a_resumed_run_keeps_the_defaults_that_it_began_with(coco, tmp_path):
    train_main(tiny_args(tmp_path, coco.save(), "DATASETS.FIT_DEFAULTS", False))
    train_main(tiny_args(tmp_path, coco.save(), "SOLVER.MAX_ITER", 5, flags=["--resume"]))
    assert "RANDOM_FLIP: horizontal" in load(tmp_path / "model_final.pth")["config"]


def test_the_limits_make_room_for_the_fullest_image_unless_they_are_set(coco):
    for n in range(298):
        coco.add_object(1, 1, [4 * (n % 20), 4 * (n // 20), 3, 3])
    cfg = planned(coco.save(), typed={"MODEL.RPN.POST_NMS_TOPK_TEST": 50})
    rpn = cfg.MODEL.RPN
    assert (cfg.TEST.DETECTIONS_PER_IMAGE, rpn.POST_NMS_TOPK_TRAIN) == (600, 1200)
    assert (rpn.POST_NMS_TOPK_TEST, cfg.TEST.FIXED_LIMITS) == (50, ["MODEL.RPN.POST_NMS_TOPK_TEST"])


def sure_everywhere(name, folder):
    """A detector with the usual limit on detections, which sees an object at most anchors."""
    checkpoint = checkpoint_of(name, folder, {DETECTIONS: 100, "INPUT.MIN_SIZE_TEST": 0})
    content = load(checkpoint)
    for key, bias in content["model"].items():
        if key.endswith(("objectness_logits.bias", "head.cls_score.bias")):
            bias.fill_(3)
    torch.save(content, checkpoint)
    return checkpoint


@pytest.mark.parametrize("name", ["faster_rcnn", "cascade_rcnn", "retinanet"])
def test_the_limits_grow_in_a_crowded_image_and_only_there(name, tmp_path):
    checkpoint = sure_everywhere(f"{name}_acfpn_R50", tmp_path)
    image = np.random.default_rng(0).integers(0, 255, (384, 448, 3), np.uint8)
    free = Predictor.from_checkpoint(checkpoint, device="cpu")
    fixed = Predictor.from_checkpoint(checkpoint, settings={DETECTIONS: 100})
    assert len(free(image)) > 150 and len(fixed(image)) == 100
    with torch.no_grad():  # it has its own limits back
        assert len(free.model([free.prepare(free.read(image))])[0]["instances"]) <= 100


def test_threads_may_share_a_predictor(tmp_path):
    predictor = Predictor.from_checkpoint(sure_everywhere("faster_rcnn_acfpn_R50", tmp_path))
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 255, (side, side, 3), np.uint8) for side in (160, 32)] * 3
    with ThreadPoolExecutor(3) as pool:
        together = [len(found) for found in pool.map(predictor, images)]
    assert together == [len(found) for found in predictor(images)]


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet"])
def test_an_exported_files_limits_grow_too(name, tmp_path):
    checkpoint = sure_everywhere(f"{name}_acfpn_R50", tmp_path)
    small = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    export_onnx(checkpoint, file := tmp_path / "model.onnx", image=small)
    image = np.random.default_rng(1).integers(0, 255, (384, 448, 3), np.uint8)
    found = onnxruntime.InferenceSession(file).run(None, {"image": image})[0]
    expected = Predictor.from_checkpoint(checkpoint, device="cpu")(image)
    assert 150 < len(found) == pytest.approx(len(expected), rel=0.02)


@pytest.mark.parametrize("form", ["the same path", "a copy", "saved anew", "not decoded"])
def test_validation_images_are_left_out_of_training(coco, form, monkeypatch):
    train, val = coco.save(), copy.deepcopy(coco)
    del val.images[2:], val.annotations[4:]
    if form != "the same path":
        val.images[0]["file_name"] = "other.png"
        shutil.copy(coco.image(1), other := coco.folder / "images/other.png")
    if form == "saved anew":
        Image.open(coco.image(1)).save(other, format="BMP")
    elif form == "not decoded":
        monkeypatch.setattr("acfpn_d2.data.checks.DECODE_UP_TO", 0)
    cfg = planned(train, val.save("val.json"))
    assert [one["image_id"] for one in training_records(cfg)] == [3, 4, 5, 6]


def test_sets_that_others_registered_do_not_leak_either(coco, tmp_path, request):
    cfg, records = config_for(coco.save(), tmp_path), read_dataset(coco.save()).records()
    for name, some in (("tests_all", records), ("tests_some", records[:2])):
        DatasetCatalog.register(name, lambda some=some: some)
        request.addfinalizer(lambda name=name: unregister(name))
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("tests_all",), ("tests_some",)
    assert training_records(cfg) == records[2:]


@pytest.mark.parametrize("name", ["labels.json", "copy.json"])
def test_scores_on_the_training_set_are_called_so(coco, tmp_path, capsys, name):
    args = tiny_args(tmp_path, coco.save())
    args[args.index("--val-data") + 1] = str(coco.save(name))
    train_main(args)
    assert ", the training set:" in capsys.readouterr().out
    assert len(training_records(planned(coco.save(), coco.save(name)))) == 6


def test_check_data_gives_trainings_verdict(tmp_path, capsys):
    crowds, tiny = CocoFile(tmp_path / "crowds"), CocoFile(tmp_path / "tiny", count=1)
    for one in crowds.annotations:
        one["iscrowd"] = 1
    Image.new("L", (9000, 6000)).save(tiny.image(1))
    tiny.images[0].update(width=9000, height=6000)
    tiny.annotations.clear(), tiny.add_object(1, 1, [4, 4, 8, 8])
    assert "nothing to train on" in refusal(capsys, ["check-data", crowds.save()], main)
    main(["check-data", str(tiny.save())])
    assert "turns tiles on" in capsys.readouterr().out
    for data, cause in ((crowds, "nothing to train on"), (tiny, "shrink to under 3 pixels")):
        with pytest.raises(InputError, match=cause):
            planned(data.save())
    assert planned(tiny.save(), typed={"INPUT.MIN_SIZE_TRAIN": [3000]}).INPUT.MAX_SIZE_TRAIN > 4500


def test_a_turned_box_is_the_upright_one_around_it(coco):
    for one, degrees in zip(coco.annotations, (90, 30.0, 180), strict=False):
        one.update(bbox=[20, 28, 40, 8], segmentation=[], attributes={"rotation": degrees})
    boxes = [one.box for one in read_dataset(coco.save()).annotations()][:3]
    expected = [(36, 12, 8, 40), (20.68, 18.54, 38.64, 26.93), (20, 28, 40, 8)]
    np.testing.assert_allclose(boxes, expected, atol=0.01)


def test_copies_of_a_label_are_counted_and_look_alikes_stay(coco):
    first = coco.annotations[0]
    coco.annotations += [first, first, {**first, "category_id": 2}]
    coco.add_object(1, 2, first["bbox"])  # the same box, with another mask
    coco.annotations[-1]["category_id"] = 1
    dataset = read_dataset(coco.save())
    assert (dataset.object_count, len(dataset.warnings)) == (14, 2)
