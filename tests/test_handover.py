"""``labels.json`` and ``counts.csv``."""

import csv
import json
import shutil
from collections import Counter

import numpy as np
import pycocotools.mask as mask_util
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from acfpn_cli import main, train_main
from acfpn_d2 import InputError
from acfpn_d2.data import read_dataset
from acfpn_d2.inference import Detections, Predictor
from acfpn_d2.inference.polygons import mask_as_polygons
from acfpn_d2.spreadsheet import write_csv

from .support import CLASSES, checkpoint_of, load, tiny_args
from .test_predict import predict, write_video


def table(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream))


@pytest.fixture
def discs(monkeypatch):
    """Any model finds two discs in an image, and none in a white one."""
    y, x = np.mgrid[:28, :28]
    disc = torch.tensor(12 - np.hypot(x - 13.5, y - 13.5)).sigmoid().float()

    def detect(_, prepared):
        boxes, size = torch.tensor([[4.0, 6, 40, 50], [50, 8, 90, 40]]), prepared["height"]
        found = Detections(
            (size, prepared["width"]),
            boxes,
            torch.tensor([0.9, 0.8]),
            torch.tensor([2, 0]),
            disc.expand(2, -1, -1),
        )
        return found[torch.arange(0 if prepared["image"].min() == 255 else 2)]

    monkeypatch.setattr(Predictor, "detect", detect)


def test_the_labels_are_a_dataset_of_the_photos_and_train_again(discs, coco, tmp_path, capsys):
    Image.new("RGB", (640, 480), "white").save(coco.folder / "images/é 图.jpg")
    rows = predict(coco.folder, output=(out := tmp_path / "out"))
    assert {path.name for path in out.glob("*.*")} == {
        "predictions.json",
        "labels.json",
        "counts.csv",
    }
    labels = COCO(out / "labels.json")
    assert [one["file_name"] for one in labels.imgs.values()][-2:] == [
        "images/img6.png",
        "images/é 图.jpg",
    ]
    assert "Model-labelled" in labels.dataset["info"]["description"]
    assert [one["name"] for one in labels.cats.values()] == CLASSES
    for label, row in zip(labels.anns.values(), rows, strict=True):
        assert all(label[key] == row[key] for key in ("image_id", "category_id", "bbox", "score"))
        assert isinstance(label["segmentation"], list)
        assert mask_util.iou([labels.annToRLE(label)], [row["segmentation"]], [0]) > 0.97
        assert label["area"] == pytest.approx(mask_util.area(row["segmentation"]), rel=0.03)

    main(["check-data", str(out), "--masks"])
    assert "model-labelled" in capsys.readouterr().out
    assert read_dataset(out).image_root == coco.folder  # and not the drawn pictures beside it
    train_main(tiny_args(tmp_path / "run", out / "labels.json", "SOLVER.MAX_ITER", 1))
    assert load(tmp_path / "run/model_final.pth")["class_names"] == CLASSES


def test_a_drawn_picture_is_never_taken_for_its_photo(discs, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (640, 480)).save(photos / "a.jpg")
    predict(photos, output=tmp_path / "out")
    shutil.move(photos, tmp_path / "moved")
    with pytest.raises(InputError, match="has drawn boxes on"):
        read_dataset(tmp_path / "out/labels.json")
    assert read_dataset(tmp_path / "out/labels.json", tmp_path / "moved").object_count == 2


def test_frames_are_counted_but_are_no_labels(discs, coco, tmp_path, capsys):
    video = write_video(tmp_path / "clip.avi", coco, 2)
    Image.new("RGB", (96, 64), "white").save(blank := coco.folder / "blank.png")
    predict(video, blank, coco.image(1), output=tmp_path / "out")
    assert table(tmp_path / "out/counts.csv") == [
        ["image_id", "file_name", "frame", *CLASSES],
        ["1", str(video), "0", "1", "0", "1"],
        ["2", str(video), "1", "1", "0", "1"],
        ["3", str(blank), "", "0", "0", "0"],
        ["4", str(coco.image(1)), "", "1", "0", "1"],
    ]
    assert "lacks the frames" in capsys.readouterr().out
    photos = read_dataset(tmp_path / "out").photos
    assert [(one.id, one.path) for one in photos] == [(3, str(blank)), (4, str(coco.image(1)))]
    predict(video, output=tmp_path / "film")
    assert not (tmp_path / "film/labels.json").exists()


@pytest.mark.parametrize("name", ["keypoint_rcnn_acfpn_R50", "retinanet_acfpn_R50"])
def test_a_real_models_labels_are_read_back(name, coco, tmp_path):
    torch.save(load(path := checkpoint_of(name, tmp_path)) | {"class_ids": [0, 1, 2]}, path)
    rows = predict(coco.folder, "--threshold", 0, output=tmp_path / "out", checkpoint=path)
    dataset = read_dataset(tmp_path / "out")
    assert dataset.classes.ids == (1, 2, 3) and not dataset.bad_keypoints
    assert len(dataset.keypoint_names) == (17 if "keypoint" in name else 0)
    expected = Counter(row["category_name"] for row in rows)
    assert Counter(CLASSES[one.class_index] for one in dataset.annotations()) == expected
    totals = np.array(table(tmp_path / "out/counts.csv"))[1:, 3:].astype(int).sum(0)
    assert totals.tolist() == [expected[name] for name in CLASSES]


@given(st.integers(0, 999), st.integers(150, 600), st.integers(150, 600))
def test_polygons_cover_the_pasted_mask_with_its_parts_and_holes(seed, width, height):
    noise = torch.randn(1, 1, 7, 7, generator=torch.Generator().manual_seed(seed))
    mask = (3 * torch.nn.functional.interpolate(noise + 0.5, 28, mode="bicubic")[0]).sigmoid()
    box = torch.tensor([[10.3, 20.6, 10 + width, 20 + height]])
    (row,) = Detections((640, 640), box, torch.ones(1), torch.zeros(1), mask).rows(1)
    polygons = mask_as_polygons(mask[0].numpy(), box[0].double().numpy())
    drawn = mask_util.merge(mask_util.frPyObjects(polygons, 640, 640))
    assert mask_util.iou([drawn], [row["segmentation"]], [0]) > 0.98
    assert mask_as_polygons(np.full((28, 28), 0.4), box[0].numpy()) == []


def test_text_that_a_spreadsheet_would_change_is_marked_as_text(tmp_path):
    changed = ["=1+1", "+a", "-b", "@c", "\t=d", "007", "1.10", "3-4", "1e5", "12:30", "SEPT2"]
    kept = ["cat", "0", "12", "001.jpg", "2nd", "mayfly", 'a,"b"\nc', "猫", "/photos/=x.jpg"]
    write_csv(file := tmp_path / "table.csv", [changed, kept, [-1.5, None]])
    assert table(file) == [[f"'{text}" for text in changed], kept, ["-1.5", ""]]
    assert file.read_bytes().startswith(b"\xef\xbb\xbf")


def test_label_studios_rectangle_and_polygons_of_one_object_are_one(coco):
    def result(control, name, **value):
        kind = "polygonlabels" if "points" in value else "rectanglelabels"
        size = {"original_width": 96, "original_height": 64}
        return {"from_name": control, "value": {**value, kind: [name]}, **size}

    def triangle(x):
        return [[x, 10], [x + 10, 10], [x, 30]]

    results = [
        result("label_rectangles", "kite", x=10, y=10, width=30, height=20),
        result("labelpolygons", "kite", points=triangle(10)),
        result("labelpolygons", "kite", points=triangle(30)),
        result("labelpolygons", "kite", points=triangle(70)),  # drawn later, elsewhere
    ]
    task = {
        "data": {"image": "/data/local-files/?d=img1.png"},
        "annotations": [{"result": results}],
    }
    (file := coco.folder / "tasks.json").write_text(json.dumps([task]))
    assert [len(one.mask) for one in read_dataset(file).annotations()] == [2, 1]
