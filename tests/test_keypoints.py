"""Keypoints of one's own, from the label file to the predictions."""

import json

import numpy as np
import pycocotools.mask as mask_util
import pytest
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json
from PIL import Image

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor
from acfpn_d2.data import Mapper, read_dataset
from acfpn_d2.data.keypoints import Keypoints
from acfpn_d2.evaluation.scoring import score
from acfpn_d2.training import Request, resolve

from . import label_files as tools
from .support import HEIGHT, TINY, WIDTH, rasterised, scores, tiny_args

NAMES = ["left_top", "right_top", "foot"]
ON = {"MODEL.KEYPOINT_ON": True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": [16]}


@pytest.fixture
def posed(coco):
    for category in coco.categories:
        category["keypoints"] = NAMES
    for one in coco.annotations:
        x, y, w, _ = one["bbox"]
        one["keypoints"] = [x + 1, y + 1, 2, x + w - 2, y + 2, 1, 0, 0, 0]
    return coco


def plan_for(file, tmp_path, typed=ON, config=TINY):
    data = {"DATASETS.TRAIN": [str(file)], "OUTPUT_DIR": str(tmp_path / "run"), "MODEL.WEIGHTS": ""}
    return resolve(Request(config, {**data, **typed, "MODEL.DEVICE": "cpu"})).cfg


def test_keypoints_are_trained_scored_drawn_and_predicted(posed, tmp_path):
    posed.annotations = [one for one in posed.annotations if one["image_id"] != 4]
    del posed.annotations[0]["keypoints"]
    run, pairs = tmp_path / "run", [word for pair in ON.items() for word in pair]
    train_main(tiny_args(run, posed.save(), *pairs, "SOLVER.MAX_ITER", 4))
    assert scores(run)["keypoints"]["AP"] >= 0
    assert "loss_keypoint" in (run / "metrics.json").read_text()

    model = str(run / "model_final.pth")
    predictor = Predictor.from_checkpoint(model, threshold=0)
    assert predictor.keypoint_names == NAMES
    assert predictor(posed.image(1)).pred_keypoints.shape[1:] == (3, 3)
    main(["predict", model, str(posed.image(1)), "--threshold=0", f"--output={tmp_path / 'out'}"])
    assert len(json.loads((tmp_path / "out/predictions.json").read_text())[0]["keypoints"]) == 9

    again = ["MODEL.WEIGHTS", model, "OUTPUT_DIR", str(tmp_path / "again")]
    train_main(["--eval-only", "--val-data", str(posed.save()), *again])
    assert scores(tmp_path / "again")["keypoints"] == scores(run)["keypoints"]


@pytest.mark.parametrize("rle", [False, True])
def test_a_flip_swaps_the_pairs(posed, tmp_path, rle):
    for one in posed.annotations if rle else ():
        counts = mask_util.encode(rasterised(one["segmentation"]))["counts"].decode()
        one["segmentation"] = {"size": [HEIGHT, WIDTH], "counts": counts}
    sizes = {"INPUT.MIN_SIZE_TRAIN": [HEIGHT], "INPUT.RANDOM_FLIP": "horizontal"}
    cfg = plan_for(posed.save(), tmp_path, {**ON, **sizes})
    mapper, record = Mapper(cfg, True), DatasetCatalog.get(cfg.DATASETS.TRAIN[0])[0]
    np.random.seed(0)
    seen = {str(mapper(record)["instances"].gt_keypoints.tensor[0].tolist()) for _ in range(12)}
    (x1, y1), (x2, y2) = (
        np.reshape(posed.annotations[0]["keypoints"], (3, 3))[:2, :2] + 0.5
    ).tolist()
    plain, mirrored = [[x1, y1, 2.0], [x2, y2, 1.0]], [[WIDTH - x2, y2, 1.0], [WIDTH - x1, y1, 2.0]]
    assert seen == {str([*points, [0.0] * 3]) for points in (plain, mirrored)}

    cfg = plan_for(posed.save(), tmp_path, sizes)
    assert not any(Mapper(cfg, True)(record)["instances"].has("gt_keypoints") for _ in range(6))


@pytest.mark.parametrize(
    ("category", "pairs"),
    [
        ({"keypoints": ["L_Eye", "nose", "R_Eye"]}, (("L_Eye", "R_Eye"),)),
        ({"keypoints": ["topLeft", "topRight", "bright"]}, (("topLeft", "topRight"),)),
        ({"keypoints": ["left_eye", "right_eye", "left_horn"]}, None),
        ({"keypoints": ["1", "2"]}, None),
        ({"keypoints": ["a", "b", "c"], "flip_pairs": [[0, "c"]]}, (("a", "c"),)),
        ({"keypoints": ["a", "b"], "flip_pairs": []}, ()),
    ],
)
def test_flip_pairs(category, pairs):
    assert Keypoints.of([category], []).flip_pairs == pairs


def test_sigmas_and_flips_follow_the_file(posed, tmp_path):
    posed.categories[1:] = []
    posed.annotations = [{**one, "category_id": 1} for one in posed.annotations]
    cfg = plan_for(posed.save(), tmp_path)
    assert (cfg.INPUT.RANDOM_FLIP, cfg.TEST.KEYPOINT_OKS_SIGMAS) == ("horizontal", [0.05] * 3)
    posed.categories[0].update(keypoints=["a", "b", "c"], sigmas=[0.1, 0.2, 0.3])
    cfg = plan_for(posed.save(), tmp_path)
    assert (cfg.INPUT.RANDOM_FLIP, cfg.TEST.KEYPOINT_OKS_SIGMAS) == ("none", [0.1, 0.2, 0.3])
    with pytest.raises(InputError, match="there are 3 keypoints"):
        plan_for(posed.save(), tmp_path, {**ON, "TEST.KEYPOINT_OKS_SIGMAS": [0.1]})


def test_with_no_config_the_task_has_keypoints_unless_they_are_an_extra(posed, tmp_path):
    def task():
        cfg = plan_for(posed.save(), tmp_path, {}, config="")
        return cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON

    assert task() == (True, True)
    del posed.annotations[0]["keypoints"]
    assert task() == (True, False)
    for one in posed.annotations:
        del one["segmentation"]
    assert task() == (False, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.annotations[2].update(keypoints=[1, 2, 2]), "annotation 3 .* not 3 numbers"),
        (lambda c: c.annotations[2].update(keypoints=[9, 9, 0.7] * 3), "visibilities"),
        (lambda c: c.annotations[2].update(keypoints=[0.2, 0.4, 2] * 3), "fractions"),
        (lambda c: c.categories[1].update(keypoints=["a"]), "'wedge' and 'block'"),
        (lambda c: c.categories[0].update(sigmas=[1]), "sigmas"),
        (lambda c: c.categories[0].update(flip_pairs=[[1, 3]]), "flip pairs"),
    ],
)
def test_bad_keypoints_are_refused_only_where_they_are_used(posed, tmp_path, change, cause):
    change(posed)
    assert not plan_for(posed.save(), tmp_path, {}).MODEL.KEYPOINT_ON
    with pytest.raises(InputError, match=cause):
        plan_for(posed.save(), tmp_path)


def test_sets_with_other_keypoints_or_none_are_refused(posed, tmp_path):
    first = posed.save("first.json")
    for category in posed.categories:
        category["keypoints"] = NAMES[::-1]
    for other in (posed.save(), tools.voc(posed, tmp_path / "voc")):
        with pytest.raises(InputError, match="same ones in the same order"):
            plan_for(first, tmp_path, {**ON, "MODEL.MASK_ON": False, "DATASETS.TEST": [str(other)]})


def test_convert_keeps_keypoints_as_detectron2_reads_them(posed, tmp_path):
    main(["convert", str(posed.save()), "--output", str(output := tmp_path / "all.json")])
    assert read_dataset(output).keypoints.flip_pairs == (("left_top", "right_top"),)
    stock = load_coco_json(str(output), str(tmp_path))[0]["annotations"][0]["keypoints"]
    assert stock == read_dataset(posed.save()).records()[0]["annotations"][0]["keypoints"]


def test_yolo_poses(tmp_path):
    text = "train: .\nnames: [a]\nkpt_shape: [3, 3]\nflip_idx: [2, 1, 0]"
    tools.write(tmp_path / "a.txt", "0 .5 .5 .5 .5  .25 .5 2  0 0 0  .75 .5 1")
    Image.new("RGB", (80, 40)).save(tmp_path / "a.png")
    dataset = read_dataset(tools.write(tmp_path / "data.yaml", text))
    assert list(next(dataset.annotations()).keypoints) == [20, 20, 2, 0, 0, 0, 60, 20, 1]
    assert dataset.keypoints.flip_pairs == (("1", "3"),)


def test_more_than_twenty_objects_in_an_image_can_all_be_found(posed):
    posed.annotations = []
    for number in range(30):
        x, y = 9 * (number % 10), 12 * (number // 10)
        posed.add_object(1, 1, [x, y, 8, 8])
        posed.annotations[-1]["keypoints"] = [x + 2, y + 2, 2] * 3
    truth = read_dataset(posed.save()).ground_truth()
    rows = [{**one, "score": 1.0} for one in truth["annotations"]]
    assert score(truth, rows, "keypoints", 100, [0.05] * 3).stats[0] == pytest.approx(1)
    assert score(truth, rows[:15], "keypoints", 100, [0.05] * 3).stats[0] < 0.51
