import copy
import json
from dataclasses import replace

import numpy as np
import pytest
from detectron2.data import MetadataCatalog
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from acfpn_d2 import InputError, Trainer
from acfpn_d2.data import Classes
from acfpn_d2.data.catalog import register, registered_dataset

from .support import config_for, detections, perfect_scores

IDS = range(1, 7)


def test_scores_equal_pycocotools_on_the_original_file(coco, tmp_path):
    rng = np.random.default_rng(0)
    truth = copy.deepcopy(coco.annotations)
    for _ in range(1200):
        near = truth[rng.integers(12)]
        box = (near["bbox"] + rng.integers(-3, 4, 4)).tolist()
        coco.add_object(near["image_id"], near["category_id"] - 1, box)
    guesses = coco.annotations[12:42]
    coco.annotations[42:] = [{**one, "image_id": 6} for one in coco.annotations[42:]]
    del coco.annotations[12:24]
    coco.annotations[0].update(bbox=[5, 5, 9, 0], segmentation=[[5, 5, 9, 5, 14, 5]], area=0)
    coco.annotations += [
        {**truth[3], "iscrowd": 1, "id": 5000},
        {**truth[4], "bbox": [2, 2, 60, 60], "area": 2000, "id": 5001},
    ]
    places = {(one["image_id"], one["iscrowd"], *one["bbox"]): one for one in coco.annotations}
    coco.annotations = list(places.values())  # copies would count once
    file = coco.save()

    ours = perfect_scores(config_for(file, tmp_path), guesses, IDS)
    reference = COCO(file)
    reference.dataset["info"] = {}
    for task, other in (("bbox", "segmentation"), ("segm", "bbox")):
        rows = [{k: v for k, v in row.items() if k != other} for row in detections(tmp_path)]
        scorer = COCOeval(reference, reference.loadRes(rows), task)
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        assert 0 < ours[task]["AP"] < 90
        assert list(ours[task].values())[:5] == pytest.approx(100 * scorer.stats[:5], abs=1e-10)


def test_classes_are_matched_by_name(coco, tmp_path):
    train, truth = coco.save("train.json"), copy.deepcopy(coco.annotations)
    renumbered = {1: 30, 2: 10, 3: 20}
    for one in coco.categories:
        one["id"] = renumbered[one["id"]]
    for one in coco.annotations:
        one["category_id"] = renumbered[one["category_id"]]
    cfg = config_for(train, tmp_path, val=coco.save("val.json"))
    scores = perfect_scores(cfg, [one for one in truth if one["category_id"] != 1], IDS)["segm"]
    assert [round(scores[f"AP-{name}"]) for name in ("wedge", "block", "kite")] == [0, 100, 100]
    assert [row["category_id"] for row in detections(tmp_path)[:2]] == [10, 20]


def test_joined_sets_keep_each_classs_ap_under_its_name(coco, tmp_path):
    cfg = config_for(coco.save(), tmp_path)
    dataset = registered_dataset("tests_val")
    register("tests_val", replace(dataset, classes=Classes(dataset.classes.names, (7, 2, 5))))
    found = [one for one in coco.annotations if one["category_id"] != 1]
    scores = perfect_scores(cfg, found, IDS)["bbox"]
    assert [round(scores[f"AP-{name}"]) for name in ("wedge", "block", "kite")] == [0, 100, 100]


def test_a_test_set_may_lack_a_class_but_not_add_one(coco, tmp_path):
    train, truth = coco.save("train.json"), copy.deepcopy(coco.annotations)
    coco.categories[0]["name"] = "Wedge"
    with pytest.raises(InputError, match="'Wedge', but the model's classes are 'wedge'"):
        Trainer.build_evaluator(config_for(train, tmp_path, val=coco.save("val.json")), "tests_val")
    coco.annotations = [one for one in coco.annotations if one["category_id"] != 1]
    cfg = config_for(train, tmp_path, val=coco.save("val.json"))
    assert perfect_scores(cfg, truth, IDS)["bbox"]["AP"] == pytest.approx(100)


def test_mended_labels_are_scored_afresh(coco, tmp_path):
    truth = copy.deepcopy(coco.annotations)
    coco.annotations[0]["category_id"] = 2
    assert perfect_scores(config_for(coco.save(), tmp_path), truth, IDS)["bbox"]["AP"] < 95
    coco.annotations = truth
    scores = perfect_scores(config_for(coco.save(), tmp_path), truth, IDS)
    assert scores["bbox"]["AP"] == pytest.approx(100)


def test_an_image_without_objects_counts(coco, tmp_path):
    truth = copy.deepcopy(coco.annotations)
    del coco.annotations[:2]
    assert perfect_scores(config_for(coco.save(), tmp_path), truth, IDS)["bbox"]["AP"] < 95


def test_the_scorer_takes_as_many_detections_as_the_model_gives(coco, tmp_path):
    for n in range(150):
        coco.add_object(1, 1, [6 * (n % 15), 6 * (n // 15), 4, 4])
    cfg = config_for(coco.save(), tmp_path, "TEST.DETECTIONS_PER_IMAGE", 100)
    assert perfect_scores(cfg, coco.annotations, IDS)["bbox"]["AP"] == pytest.approx(100)


def test_a_set_without_labels_gives_a_results_file(coco, tmp_path):
    val = coco.folder / "test.json"
    val.write_text(json.dumps({"images": coco.images, "categories": coco.categories}))
    assert perfect_scores(config_for(coco.save(), tmp_path, val=val), coco.annotations, IDS) == {}
    assert [row["bbox"] for row in detections(tmp_path)] == [
        one["bbox"] for one in coco.annotations
    ]


def test_other_evaluators_get_the_normalised_labels(coco, tmp_path):
    for one in coco.annotations:
        one["id"] -= 1
    config_for(coco.save(encoding="utf-8-sig"), tmp_path)
    assert sorted(COCO(MetadataCatalog.get("tests_val").json_file).anns) == list(range(1, 13))
