"""``acfpn eval``, a run's report, and the threshold that a checkpoint keeps."""

import base64
import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser

import onnx
import pytest
import torch
from detectron2.evaluation import DatasetEvaluators
from PIL import Image

from acfpn_cli import main, train_main
from acfpn_d2 import Predictor, Trainer, register_coco
from acfpn_d2.inference import Detections
from benchmarks import report as report_benchmark

from .support import (
    CLASSES,
    HEIGHT,
    ROOT,
    WIDTH,
    CocoFile,
    checkpoint_of,
    config_for,
    load,
    refusal,
    scores,
    tiny_args,
)

STORED = ROOT / "tests/stored/format_1/model_final.pth"
TASKS = ("bbox", "segm")


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.pieces = set(), [], []
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join("".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.pieces.append(data)


def evaluate(checkpoint, data, output, *more):
    main(["eval", *map(str, (checkpoint, data, "--output", output, *more))])
    return json.loads((output / "scores.json").read_text())


def suspects(folder):
    with (folder / "suspects.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def known(tmp_path, monkeypatch):
    """24 objects. Any model finds them at 0.905, and a false one in each image at 0.595."""
    coco = CocoFile(tmp_path / "known", count=12)
    truth = json.loads(json.dumps(coco.annotations))

    def found_by(_, sample):
        own = [one for one in truth if one["image_id"] == sample["image_id"]]
        boxes = torch.tensor([*(one["bbox"] for one in own), [44, 56, 6, 6]]).float()
        boxes[:, 2:] += boxes[:, :2]
        classes = torch.tensor([*(one["category_id"] - 1 for one in own), 0])
        sureness = torch.tensor([0.905, 0.905, 0.595])
        return Detections((HEIGHT, WIDTH), boxes, sureness, classes, torch.ones(3, 28, 28))

    monkeypatch.setattr(Detections, "found_by", found_by)
    return coco


def test_the_command_gives_the_runs_scores_and_its_report(finished_run, tmp_path):
    run, data = finished_run
    before = (run / "model_final.pth").read_bytes()
    result, own = evaluate(run / "model_final.pth", data.parent, tmp_path / "out"), scores(run)
    assert [result[task] for task in TASKS] == [own["bbox"], own["segm"]]
    assert (run / "model_final.pth").read_bytes() == before
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "scores.json",
        "report.html",
        "suspects.csv",
        "coco_instances_results.json",
    }
    for page in map(Page, (tmp_path / "out", run / "inference")):
        assert f"Box AP{result['bbox']['AP']:.1f}" in page.text
        assert "trained on these labels" in page.text
        assert all(link.startswith(("data:", "#")) for link in page.links)
        assert "script" not in page.tags and not re.search(r"url\(|@import", page.source)
        assert str(data.parent) not in page.source and str(run) not in page.source


def test_label_errors_are_listed_and_drawn(known, tmp_path):
    known.annotations[0]["category_id"] = 3
    missing = known.annotations.pop(3)
    exif = Image.Exif()
    exif[0x010F] = "a private camera"
    Image.open(known.image(1)).save(known.image(1), "JPEG", exif=exif)
    analysis = evaluate(STORED, known.save(), tmp_path / "out")["analysis"]
    counts = [analysis[key] for key in ("best_threshold", "true", "false", "missed")]
    assert counts == [0.75, 22, 2, 1]

    wrong, lacking, *_ = suspects(tmp_path / "out")
    described = [wrong[key] for key in ("file_name", "problem", "label", "detection")]
    assert described == ["img1.png", "wrong class", "kite", "wedge"]
    assert (lacking["file_name"], lacking["problem"]) == ("img2.png", "missing object")
    assert float(lacking["detection_x"]) == missing["bbox"][0]
    page = Page(tmp_path / "out")
    assert "kite taken for wedge (1)" in page.text and "trained on" not in page.text
    pictures = [base64.b64decode(x.partition(",")[2]) for x in page.links if "image/" in x]
    assert Image.open(io.BytesIO(pictures[0])).size == (WIDTH, HEIGHT)
    assert len(pictures) == 2 * 2 + 14 and not any(b"private" in one for one in pictures)


def test_names_stay_text(known, tmp_path):
    names = ['<img src=x onerror="a">', "=1+1", "日本 {{ 7*7 }} עברית"]
    for category, name in zip(known.categories, names, strict=True):
        category["name"] = name
    known.images[0]["file_name"] = file = '@<b>é, "1".png'
    known.image(1).rename(known.image(1).with_name(file))
    known.annotations[0]["category_id"] = 2
    checkpoint = checkpoint_of("faster_rcnn_acfpn_R50", tmp_path, {"MODEL.CLASS_NAMES": names})
    content = load(checkpoint) | {"class_names": names}
    torch.save(content, checkpoint)
    evaluate(checkpoint, known.save(), tmp_path / "out")
    page, first = Page(tmp_path / "out"), suspects(tmp_path / "out")[0]
    assert all(name in page.text for name in (*names, file)) and "x" not in page.links
    assert [first[key] for key in ("file_name", "label", "detection")] == [
        f"'{file}",
        "'=1+1",
        names[0],
    ]


@pytest.mark.parametrize("count", [1, 120])
def test_any_number_of_classes_is_reported(coco, tmp_path, count):
    names = [f"kind {number}" for number in range(count)]
    coco.categories = [{"id": id_, "name": name} for id_, name in enumerate(names)]
    for id_ in range(120):
        coco.add_object(1 + id_ % 6, 1, [id_ % 40, id_ // 4, 9, 9])
    for number, one in enumerate(coco.annotations):
        one["category_id"] = number % count
    train_main(tiny_args(tmp_path / "run", coco.save(), "SOLVER.MAX_ITER", 1))
    text, found = Page(tmp_path / "run/inference").text, scores(tmp_path / "run")
    labels, ap = (
        -(-132 // count),
        [found[task].get("AP-kind 0", found[task]["AP"]) for task in TASKS],
    )
    assert f"kind 0{labels} {ap[0]:.1f}{ap[1]:.1f}" in text
    assert ("The 20 classes with the fewest errors are left out" in text) == (count > 100)


def test_a_keypoint_model_is_reported_though_a_class_has_no_labels(coco, tmp_path):
    coco.annotations = [one for one in coco.annotations if one["category_id"] != 2]
    for one in coco.annotations:
        one["keypoints"] = [*one["bbox"][:2], 2] * 17
    checkpoint = checkpoint_of("keypoint_rcnn_acfpn_R50", tmp_path)
    result = evaluate(checkpoint, coco.save(), tmp_path / "out")
    assert result["keypoints"]["AP-block"] is None and result["analysis"]["intervals"]["keypoints"]
    assert "Keypoint AP" in Page(tmp_path / "out").text


def test_a_model_that_finds_nothing_scores_zero(coco, tmp_path):
    nothing = ["--set", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1]
    result = evaluate(STORED, coco.save(), tmp_path / "out", *nothing)
    assert (result["bbox"]["AP"], result["segm"]["AP"], result["analysis"]["missed"]) == (0, 0, 12)
    page = Page(tmp_path / "out")
    assert "finds nothing" in page.text and "nan" not in page.text.lower().split()
    assert suspects(tmp_path / "out") == []


def test_a_registered_set_is_scored_with_augmentation(coco, tmp_path):
    register_coco("tests_val", coco.save())
    sizes = ["--set", "TEST.AUG.ENABLED", True, "--set", "TEST.AUG.MIN_SIZES", "(64,96)"]
    assert "bbox" in evaluate(STORED, "tests_val", tmp_path / "augmented", *sizes)
    evaluate(STORED, "tests_val", tmp_path / "plain")
    assert len({file.read_text() for file in tmp_path.glob("*/coco_instances_results.json")}) == 2


def test_two_models_are_compared(coco, tmp_path, capsys):
    rival = checkpoint_of("retinanet_acfpn_R50", tmp_path)
    result = evaluate(STORED, coco.save(), tmp_path / "out", "--compare", rival)
    alone = evaluate(rival, coco.save(), tmp_path / "alone")
    assert result["compared"]["bbox"] == alone["bbox"]
    ((task, lead),) = result["compared"]["lead"].items()
    assert (task, lead["AP"]) == ("bbox", result["bbox"]["AP"] - alone["bbox"]["AP"])
    assert lead["interval"][0] < lead["AP"] < lead["interval"][1]
    assert lead["verdict"] in capsys.readouterr().out
    assert f"Box AP: {lead['verdict']}" in Page(tmp_path / "out").text


def test_a_mask_model_is_scored_on_boxes_where_there_are_no_masks(coco, tmp_path, capsys):
    expected = evaluate(STORED, coco.save(), tmp_path / "masks")["bbox"]["AP"]
    del coco.annotations[0]["segmentation"]
    args = ["eval", STORED, coco.save(), "--output", tmp_path / "some"]
    assert "MODEL.MASK_ON False" in refusal(capsys, args, main)
    advised = evaluate(STORED, coco.save(), tmp_path / "some", "--set", "MODEL.MASK_ON", False)
    for one in coco.annotations[1:]:
        del one["segmentation"]
    for result in (advised, evaluate(STORED, coco.save(), tmp_path / "none")):
        assert "segm" not in result and result["bbox"]["AP"] == expected


def test_an_image_that_is_gone_leaves_a_gap(known, tmp_path, monkeypatch):
    test = Trainer.test

    def test_then_lose(cfg, model):
        results = test(cfg, model)
        known.image(1).unlink()
        return results

    monkeypatch.setattr(Trainer, "test", test_then_lose)
    evaluate(STORED, known.save(), tmp_path / "out", "--threshold", 0.5)
    assert "can't be read" in (text := Page(tmp_path / "out").text) and "24 true, 12 false" in text


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--compare", "absent.pth"], "no such file"),
        (["--threshold", 50], "to 1"),
        (["--images", "absent"], "does not exist"),
        (["--set", "SOLVER.BASE_LR", 3], "no effect"),
    ],
)
def test_a_bad_argument_stops_before_any_work(coco, tmp_path, capsys, more, cause):
    args = ["eval", STORED, coco.save(), "--output", tmp_path / "out", *more]
    assert cause in refusal(capsys, args, main)
    assert not (tmp_path / "out").exists()


def test_a_used_folder_and_data_without_labels_are_refused(coco, tmp_path, capsys):
    assert "in use" in refusal(capsys, ["eval", STORED, coco.save(), "--output", coco.folder], main)
    output = ["--output", tmp_path / "out"]
    assert "No such file" in refusal(capsys, ["eval", STORED, "absent", *output], main)
    coco.annotations = []
    assert "acfpn predict" in refusal(capsys, ["eval", STORED, coco.save(), *output], main)


def test_checkpoints_keep_their_threshold_for_predict_and_export(
    known, tmp_path, monkeypatch, capsys
):
    train_main(tiny_args(run := tmp_path / "run", known.save(), "TEST.EVAL_PERIOD", 2))
    assert [load(file)["threshold"] for file in sorted(run.glob("*.pth"))] == [0.75] * 3
    assert "the best threshold, 0.75: 24 true, 0 false" in capsys.readouterr().out
    monkeypatch.undo()
    final, key = run / "model_final.pth", "MODEL.ROI_HEADS.SCORE_THRESH_TEST"
    assert "trainer" in load(final)

    def predicting(*more, checkpoint=final):
        shutil.rmtree(output := tmp_path / "out", ignore_errors=True)
        main(list(map(str, ["predict", checkpoint, known.image(1), "--output", output, *more])))
        used = json.loads((output / "labels.json").read_text())["info"]["threshold"]
        return used, re.findall(r"Threshold \S+ \w+", capsys.readouterr().out)

    assert predicting() == (0.75, ["Threshold 0.75: the"])
    assert predicting("--threshold", 0.2) == predicting("--set", key, 0.2) == (0.2, [])
    assert predicting(checkpoint=STORED) == (0.5, ["Threshold 0.5: no"])
    assert Predictor.from_checkpoint(final).threshold == 0
    main(["export", str(final), "--output", str(file := tmp_path / "model.onnx")])
    assert {one.key: one.value for one in onnx.load(file).metadata_props}[
        "score_threshold"
    ] == "0.75"
    assert "Threshold 0.75" in capsys.readouterr().out

    few = CocoFile(tmp_path / "few").save()  # a model that is trained on has no threshold yet
    train_main(tiny_args(tmp_path / "next", few, "MODEL.WEIGHTS", final))
    assert load(tmp_path / "next/model_final.pth").get("threshold") is None


def test_a_wrapped_evaluator_still_gives_the_report(coco, tmp_path):
    class Wrapping(Trainer):
        @classmethod
        def build_evaluator(cls, cfg, name):
            return DatasetEvaluators([super().build_evaluator(cfg, name)])

    Wrapping(config_for(coco.save(), tmp_path, "SOLVER.MAX_ITER", 1)).train()
    assert all(name in Page(tmp_path / "inference").text for name in CLASSES)


def test_the_report_benchmark_runs(coco, capsys):
    report_benchmark.main(["time", str(coco.folder), "--images", "10"])
    assert "MB" in capsys.readouterr().out
