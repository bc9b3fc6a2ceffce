"""Tiles in prediction and scoring: each object comes out once and whole, wherever the seams lie."""

import json
import os
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from acfpn_cli import main
from acfpn_d2 import InputError, Predictor
from acfpn_d2.data.tiling import OVERLAP, Tile, tiles_over
from acfpn_d2.inference import Detections
from acfpn_d2.inference.seams import join, worth_joining
from acfpn_d2.inference.tiles import detect_in_tiles

from .support import checkpoint_of, refusal, tiny_config
from .test_predict import STORED, predict

TILE = 64


class FindsColours(torch.nn.Module):
    """Each colour's visible part is an object, whose keypoint is its white dot, if that shows."""

    def __init__(self, colours):
        super().__init__()
        self.colours = colours

    def forward(self, samples):
        return [{"instances": self.find(sample["image"])} for sample in samples]

    def find(self, image):
        boxes, masks, points = [], [], []
        for colour in self.colours:
            own = (image[0] == colour) & (image[1] == 255 - colour)
            if own.sum() >= 4:
                rows, columns = own.nonzero().T
                top, left = rows.min(), columns.min()
                bottom, right = rows.max() + 1, columns.max() + 1
                boxes.append([left, top, right, bottom])
                masks.append(F.interpolate(own[None, None, top:bottom, left:right].float(), 28))
                y, x = divmod(int((image[2] * own).argmax()), own.shape[1])
                points.append([[x + 0.5, y + 0.5, image[2, y, x] / 255]])
        return Instances(
            image.shape[1:],
            pred_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32).view(-1, 4)),
            scores=torch.full((len(boxes),), 0.9),
            pred_classes=torch.zeros(len(boxes), dtype=torch.long),
            pred_masks=torch.cat([torch.zeros(0, 1, 28, 28), *masks]),
            pred_keypoints=torch.tensor(points, dtype=torch.float32).view(-1, 1, 3),
        )


def found_in(size, shapes):
    """The detections, and each shape's mask. A shape is a box, and whether it is round."""
    photo, masks = Image.new("RGB", size), []
    colours = [20 + 37 * index for index in range(len(shapes))]
    for colour, ((left, top, right, bottom), is_round) in zip(colours, shapes, strict=True):
        pen = ImageDraw.Draw(stencil := Image.new("1", size))
        (pen.ellipse if is_round else pen.rectangle)((left, top, right - 1, bottom - 1), fill=1)
        photo.paste((colour, 255 - colour, 0), mask=stencil)
        photo.putpixel(((left + right) // 2, (top + bottom) // 2), (colour, 255 - colour, 255))
        masks.append(torch.from_numpy(np.array(stencil, dtype=np.uint8) > 0))
    cfg = tiny_config("INPUT.TILE", TILE, "INPUT.FORMAT", "RGB")
    return detect_in_tiles(FindsColours(colours), cfg, photo), masks


def overlaps(found, masks):
    ours, theirs = found.instances().pred_masks[:, None], torch.stack(masks)
    return (ours & theirs).sum((2, 3)) / (ours | theirs).sum((2, 3))


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 300))
def test_the_tiles_cover_the_image_and_overlap(height, width, side):
    tiles = tiles_over(height, width, side)
    assert tiles[-1].corners == (0, 0, width, height)
    finest = [tile for tile in tiles if tile.level == 0]
    assert len({tile.resized(side) for tile in finest}) == 1
    assert finest[0].resized(side) == (min(side, height), min(side, width))
    for axis, length in enumerate((width, height)):
        starts = sorted({tile.corners[axis] for tile in finest})
        assert starts[0] == 0 and min(starts[-1] + side, length) == length
        assert (np.diff(starts) <= (1 - OVERLAP) * side + 1).all()


@given(*[st.integers(0, 70)] * 2, *[st.integers(8, 32)] * 2, st.booleans())
def test_touching_neighbours_come_out_once_whole_and_apart(left, top, width, height, is_round):
    corners = [(left + i * width, top + j * height) for i in range(3) for j in range(2)]
    boxes = [(x, y, x + width, y + height) for x, y in corners]
    found, masks = found_in((170, 140), [(box, is_round) for box in boxes])
    assert len(found) == len(boxes)
    best, which = overlaps(found, masks).max(dim=0)
    assert best.min() > 0.85
    expected = torch.tensor(boxes, dtype=torch.float32)
    torch.testing.assert_close(found.boxes[which], expected, atol=2, rtol=0)
    centres = (expected[:, :2] + expected[:, 2:]) // 2 + 0.5
    torch.testing.assert_close(found.others["pred_keypoints"][which, 0, :2], centres)


@given(*[st.integers(0, 100)] * 2, *[st.integers(70, 300)] * 2, st.booleans())
def test_an_object_larger_than_a_tile_comes_out_once(left, top, width, height, is_round):
    shapes = [((left, top, left + width, top + height), is_round), ((420, 30, 430, 42), False)]
    found, masks = found_in((450, 410), shapes)
    assert len(found) == 2
    assert overlaps(found, masks).max(dim=0).values.min() > 0.8


def test_what_only_a_coarse_level_or_a_sliver_shows_is_no_object():
    def seen(*boxes):
        boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
        return Detections((100, 180), boxes, 0.9 + 0 * boxes[:, 0], boxes[:, 0].long() * 0)

    tiles = [Tile(0, 0, 100, 100, 100, 0), Tile(80, 0, 100, 100, 100, 0)]
    tiles.append(Tile(0, 0, 180, 100, 108, 1, 100))
    real, sliver, imagined = [10, 10, 30, 30], [92, 50, 100, 70], [110, 20, 170, 80]
    assert worth_joining(seen(real, sliver), tiles[0], 0.5).tolist() == [True, False]
    assert worth_joining(seen(real, imagined), tiles[2], 0.5).tolist() == [False, True]
    found = join([seen(real), seen(), seen(imagined)], tiles, (100, 180))
    assert found.boxes.tolist() == [real]
    assert len(join([seen()] * 3, tiles, (100, 180))) == 0


@pytest.mark.parametrize(
    "name", ["keypoint_rcnn_acfpn_R50", "retinanet_acfpn_R50", "cascade_mask_rcnn_acfpn_R50"]
)
def test_one_tile_is_the_image_itself_and_several_reach_all_of_it(name, coco, tmp_path, device):
    checkpoint, photo = checkpoint_of(name, tmp_path), Image.open(coco.image(1))
    plain, tiled = (Predictor.from_checkpoint(checkpoint, tile=n, device=device) for n in (0, TILE))
    expected, found = (model(photo.crop((0, 0, TILE, TILE))) for model in (plain, tiled))
    torch.testing.assert_close(found.pred_boxes.tensor, expected.pred_boxes.tensor)
    found = tiled(photo.resize((200, 120)))
    assert found.image_size == (120, 200) and found.pred_boxes.tensor[:, 0].max() > 2 * TILE
    assert set(expected.get_fields()) - set(found.get_fields()) <= {"pred_keypoint_heatmaps"}


def test_eval_scores_what_predict_finds_in_the_whole_images(coco, tmp_path):
    flags = ["--tile", "48"]
    main(["eval", str(STORED), str(coco.save()), "--output", str(tmp_path / "e"), *flags])
    scored = json.loads((tmp_path / "e/coco_instances_results.json").read_text())
    lowest = str(Predictor.from_checkpoint(STORED).threshold)
    rows = predict(coco.image(1), *flags, "--threshold", lowest, output=tmp_path / "p")
    assert [one["bbox"] for one in scored if one["image_id"] == 1] == [one["bbox"] for one in rows]
    assert rows and rows[0]["segmentation"]["size"] == [64, 96]
    settings = json.loads((tmp_path / "e/scores.json").read_text())["scored"]["settings"]
    assert settings["INPUT.TILE"] == 48


@pytest.mark.parametrize(
    ("stored", "tile", "size"),
    [
        ({}, 32, 64),
        ({}, 256, 256),
        ({"INPUT.TRAINED_ON": [128, 128]}, 256, 128),
        ({"INPUT.TILE": 32, "INPUT.TRAINED_ON": [32, 32]}, 48, 96),
        ({"INPUT.TILE": 128, "INPUT.TRAINED_ON": [128, 128]}, None, 64),
    ],
)
def test_a_tile_is_shown_at_a_scale_that_the_model_knows(stored, tile, size, tmp_path):
    checkpoint = checkpoint_of("faster_rcnn_acfpn_R50", tmp_path, stored)
    assert size == Predictor.from_checkpoint(checkpoint, tile=tile).cfg.INPUT.MIN_SIZE_TEST
    typed = {"INPUT.MIN_SIZE_TEST": 80}
    assert (
        Predictor.from_checkpoint(checkpoint, tile=tile, settings=typed).cfg.INPUT.MIN_SIZE_TEST
        == 80
    )


def test_a_far_larger_image_is_not_shrunk_in_silence(finished_run, tmp_path, warnings_logged):
    predictor = Predictor.from_checkpoint(finished_run[0] / "model_final.pth")
    predictor(Image.new("RGB", (240, 160)))
    assert not warnings_logged("shrunk")
    predictor(Image.new("RGB", (960, 640)))
    assert warnings_logged("960x640 is shrunk 10.0 times.* up to 96x64.* --tile 64")


def test_eval_tells_of_such_images_too(coco, tmp_path, capsys):
    size = ["--set", "INPUT.MIN_SIZE_TEST", "16"]
    main(["eval", str(STORED), str(coco.save()), "--output", str(tmp_path / "e"), *size])
    assert "96x64 is shrunk 4.0 times" in capsys.readouterr().out


def test_ctrl_c_is_answered_within_an_image_and_the_job_goes_on(tmp_path, monkeypatch):
    Image.new("RGB", (200, 200)).save(photo := tmp_path / "large.png")
    calls, find = [], Detections.found_in_each

    def interrupted(model, samples):
        calls.append(os.kill(os.getpid(), signal.SIGINT))
        return find(model, samples)

    monkeypatch.setattr("acfpn_d2.inference.tiles._BATCH_ON_CPU", 1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(Detections, "found_in_each", interrupted)
        predict(photo, "--tile", TILE, "--threshold", 0, output=tmp_path / "out")
    assert stop.value.code == 130 and len(calls) <= 1
    assert json.loads((tmp_path / "out/predictions.json").read_text()) == []
    assert predict(photo, "--tile", TILE, "--threshold", 0, output=tmp_path / "out")


def test_what_does_not_go_with_tiles_is_refused(coco, tmp_path, capsys):
    args = ["predict", STORED, coco.image(1), "--output", tmp_path / "out", "--tile"]
    assert "32 or more" in refusal(capsys, [*args, 5], main)
    assert "--tile 0" in refusal(capsys, [*args, TILE, "--attention"], main)
    args = ["eval", STORED, coco.save(), "--output", tmp_path / "out", "--tile", TILE]
    assert "in tiles" in refusal(capsys, [*args, "--set", "TEST.AUG.ENABLED", True], main)
    with pytest.raises(InputError, match="set twice"):
        Predictor.from_checkpoint(STORED, tile=64, settings={"INPUT.TILE": 32})
