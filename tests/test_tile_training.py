"""Training on tiles: the labels fit, the background has its share, and decoding is rare."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.structures import BoxMode
from PIL import Image, ImageDraw
from pycocotools import mask as mask_util

from acfpn_cli import train_main
from acfpn_d2 import Predictor, Trainer
from acfpn_d2.data import samples
from acfpn_d2.data.tile_layout import lay_out
from acfpn_d2.training import Request
from acfpn_d2.training.plan import resolve

from .support import as_bitmask, config_for, load, scores, tiny_args


def large_set(folder, side=640, count=40, length=20, as_rle=False):
    """One photo with bright wedges, whose keypoint is their right angle."""
    folder.mkdir(exist_ok=True)
    photo, objects, rng = Image.new("RGB", (side, side)), [], np.random.default_rng(0)
    places = rng.permutation((side // 2 // (length + 4)) ** 2)[:count]
    for x, y in np.c_[divmod(places, side // 2 // (length + 4))].tolist():
        x, y = x * (length + 4), y * (length + 4)
        mask = [[x, y, x + length, y + length, x, y + length]]
        ImageDraw.Draw(photo).polygon(mask[0], fill="white")
        if as_rle:
            (mask,) = mask_util.frPyObjects(mask, side, side)
            mask["counts"] = mask["counts"].decode()
        one = {"bbox": [x, y, length, length], "segmentation": mask}
        objects.append({"image_id": 1, "category_id": 1, "keypoints": [x, y + length, 2], **one})
    photo.save(folder / "photo.png")
    categories = [{"id": 1, "name": "wedge", "keypoints": ["corner"]}]
    images = [{"id": 1, "file_name": "photo.png"}]
    content = {"images": images, "annotations": objects, "categories": categories}
    (file := folder / "labels.json").write_text(json.dumps(content))
    return file


@pytest.mark.parametrize("as_rle", [False, True])
def test_the_labels_are_cut_to_fit(as_rle, tmp_path, monkeypatch):
    pairs = ["INPUT.TILE", 64, "INPUT.ZOOM", [0.8, 1.3], "INPUT.RANDOM_FLIP", "none"]
    pairs += ["MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", 1]
    cfg = config_for(large_set(tmp_path / "set", as_rle=as_rle), tmp_path / "run", *pairs)
    reads, read = [], samples.read_image
    monkeypatch.setattr(samples, "read_image", lambda *args: reads.append(0) or read(*args))
    np.random.seed(0)
    tiles = [one for batch in islice(Trainer.build_train_loader(cfg), 60) for one in batch]
    shared = either = cut = 0
    for tile in tiles:
        bright, found = tile["image"][0] > 128, tile["instances"]
        labelled = torch.zeros_like(bright)
        for index in range(len(found)):
            masks = found.gt_masks[index]
            mask = as_bitmask(masks, bright.shape, as_rle)
            labelled |= mask
            box = found.gt_boxes.tensor[index]
            torch.testing.assert_close(box, masks.get_bounding_boxes().tensor[0], atol=2.5, rtol=0)
            x, y, seen = found.gt_keypoints.tensor[index, 0]
            assert not seen or (abs(x - box[0]) < 2.5 and abs(y - box[3]) < 2.5)
            cut += not seen
        if len(found) and found.gt_boxes.area().max() > 150:  # not of a coarse level
            shared, either = shared + (labelled & bright).sum(), either + (labelled | bright).sum()
    assert shared / either > 0.8 and cut > 10
    assert 0.1 < np.mean([not len(tile["instances"]) for tile in tiles]) < 0.4
    assert len(reads) == 1


def test_background_is_a_quarter_at_most_and_large_objects_are_shown_whole():
    def record(*boxes):
        objects = [{"bbox": box, "bbox_mode": BoxMode.XYWH_ABS} for box in boxes]
        return {"width": 3000, "height": 2000, "annotations": objects}

    layouts = lay_out([record([50, 50, 20, 20], [900, 500, 600, 400]), record(), record()], 100)
    assert sum(one.background for one in layouts) == pytest.approx(2 / 3)
    assert layouts[1].count > 0
    rng = np.random.default_rng(0)
    boxes = np.array([layouts[0].draw(100, 1, rng).corners for _ in range(200)])
    whole = ((boxes[:, :2] <= (900, 500)) & (boxes[:, 2:] >= (1500, 900))).all(axis=1)
    assert 0.3 < whole.mean() < 0.6
    assert (boxes >= 0).all() and (boxes[:, 2:] <= (3000, 2000)).all()


def test_a_run_remembers_its_tiles_and_leaves_no_copy(tmp_path):
    data, run = large_set(tmp_path / "set", side=256, count=20), tmp_path / "run"
    workers = ["DATALOADER.NUM_WORKERS", 1]
    train_main(tiny_args(run, data, *workers, flags=["--tile", 64, "--epochs", 2]))
    steps = load(run / "model_final.pth")["iteration"] + 1
    assert 4 <= steps <= 8  # the tiles count, not the one photo
    assert scores(run)["scored"]["settings"]["INPUT.TILE"] == 64
    assert Predictor.from_checkpoint(run / "model_final.pth").cfg.INPUT.TILE == 64
    images = [path for path in tmp_path.rglob("*") if path.suffix in (".png", ".jpg", ".npy")]
    assert {path.name for path in images} <= {"photo.png", "progress.png"}
    train_main(["--resume", "OUTPUT_DIR", str(run), "SOLVER.MAX_ITER", str(steps + 1)])
    assert Predictor.from_checkpoint(run / "model_final.pth").cfg.INPUT.TILE == 64


@pytest.mark.parametrize(
    ("side", "length", "typed", "tile", "size"),
    [
        (3000, 16, {}, 384, 384),
        (3000, 7, {}, 192, 384),
        (3000, 32, {}, 585, 384),
        (3000, 60, {}, 0, 704),
        (700, 7, {}, 0, 768),  # tiles would show nothing more
        (3000, 16, {"INPUT.TILE": 0}, 0, 768),
        (3000, 16, {"INPUT.MIN_SIZE_TEST": 1024}, 0, 1024),
        (3000, 60, {"INPUT.TILE": 512}, 512, 512),
    ],
)
def test_tiles_come_on_where_the_objects_need_them(side, length, typed, tile, size, tmp_path):
    data = large_set(tmp_path / "set", side, length=length)
    own = {"DATASETS.TRAIN": [str(data)], "DATASETS.VAL_SPLIT": 0}
    own |= {"MODEL.WEIGHTS": "", "MODEL.DEVICE": "cpu", "OUTPUT_DIR": str(tmp_path / "run")}
    given = resolve(Request(typed={**own, **typed})).cfg.INPUT
    assert (tile, size) == (given.TILE, given.MIN_SIZE_TEST)
