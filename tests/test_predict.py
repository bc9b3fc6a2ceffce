import json
import re
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc

import cv2
import numpy as np
import pycocotools.mask as mask_util
import pytest
import torch
from detectron2.engine import DefaultPredictor
from PIL import Image

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor, get_config
from acfpn_d2.data import read_image
from acfpn_d2.data.drawing import draw_objects
from acfpn_d2.inference.video import VideoReader
from benchmarks import plain

from .support import (
    CLASSES,
    ROOT,
    checkpoint_of,
    detections,
    rasterised,
    refusal,
    tiny_args,
    tiny_config,
)

STORED = ROOT / "tests/stored/format_1/model_final.pth"


@pytest.fixture(scope="module")
def predictor():
    return Predictor.from_checkpoint(STORED)


def predict(*args, output, checkpoint=STORED):
    main(["predict", *map(str, (checkpoint, *args, "--output", output))])
    return json.loads((output / "predictions.json").read_text())


def assert_same(actual, expected):
    assert len(expected) > 0 and actual.image_size == expected.image_size
    assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    for field in ("scores", "pred_classes", "pred_masks"):
        assert torch.equal(actual.get(field), expected.get(field))


def test_the_command_gives_the_evaluations_rows_with_the_datas_ids(coco, tmp_path):
    for one in coco.categories:
        one["id"] *= 10
    for one in coco.annotations:
        one["category_id"] *= 10
    train_main(tiny_args(tmp_path / "run", coco.save()))
    assert Image.open(tmp_path / "run/progress.png").width > 1000  # both panels
    expected = detections(tmp_path / "run")
    shutil.move(tmp_path / "run/model_final.pth", alone := tmp_path / "alone.pth")
    coco.save().unlink()

    rows = predict(coco.folder, "--threshold", 0, output=tmp_path / "out", checkpoint=alone)
    assert [{key: row[key] for key in expected[0]} for row in rows] == expected
    for row in rows:
        assert row["file_name"] == str(coco.image(row["image_id"]))
        assert row["category_name"] == CLASSES[row["category_id"] // 10 - 1]
    assert len(list((tmp_path / "out/images").glob("img?.jpg"))) == 6


def test_every_kind_of_input_equals_the_stock_predictor(predictor, coco):
    cfg = tiny_config("MODEL.WEIGHTS", str(STORED), file=STORED.with_name("config.yaml"))
    path = coco.folder / "colour.png"
    tinted = np.asarray(Image.open(coco.image(1)).resize((150, 90))) * [1, 0.9, 0.6]
    Image.fromarray(tinted.astype(np.uint8)).save(path)
    bgr, exif = cv2.imread(str(path)), Image.Exif()
    expected = DefaultPredictor(cfg)(bgr)["instances"].to("cpu")
    exif[0x0112] = 6
    Image.open(path).rotate(90, expand=True).save(turned := coco.folder / "turned.png", exif=exif)
    cv2.imwrite(str(deep := coco.folder / "deep.png"), bgr.astype(np.uint16) * 257)
    kinds = [path, str(path), bgr, read_image(str(path)), Image.open(path).convert("RGBA")]
    kinds += [turned, Image.open(turned), deep]
    for actual in predictor([np.zeros((300, 20, 3), np.uint8), *kinds])[1:]:
        assert_same(actual, expected)
    assert_same(predictor(path), expected)
    assert predictor([]) == []
    assert predictor(np.zeros((1, 5000), np.uint8)).image_size == (1, 5000)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.random.default_rng(0).random((8, 8, 3)), "float64"),
        (np.zeros((8, 8, 3), np.uint16), "uint16"),
        (np.zeros((3, 8, 8), np.uint8), r"\(H, W, 3\)"),
        (np.zeros((8, 8, 4), np.uint8), r"\(H, W, 3\)"),
        (np.zeros((2, 8, 8, 3), np.uint8), "as a list"),
        (np.zeros((0, 8, 3), np.uint8), "8x0"),
        (np.broadcast_to(np.uint8(0), (20000, 20000, 3)), "256,000,000"),
        (torch.zeros(3, 8, 8), "Tensor"),
        (None, "NoneType"),
        (Image.new("F", (8, 8)), "floating point"),
        ("absent.jpg", "absent.jpg does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(predictor, image, cause):
    with pytest.raises(InputError, match=cause):
        predictor(image)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "cause"), [("16320 12240", "truncated"), ("20000 20000", "256,000,000")]
)
def test_the_pixel_limit_is_above_a_phones_and_applies_before_decoding(
    predictor, tmp_path, size, cause
):
    (tmp_path / "header.pbm").write_text(f"P4 {size} ")
    with pytest.raises(InputError, match=cause):
        predictor(tmp_path / "header.pbm")


def test_the_threshold_and_the_settings(predictor, coco):
    everything = predictor(coco.image(1))
    middle = everything.scores[[0, -1]].mean().item()
    kept = Predictor.from_checkpoint(STORED, threshold=middle)(coco.image(1))
    assert 0 < len(kept) == (everything.scores > middle).sum() < len(everything)
    larger = Predictor.from_checkpoint(STORED, settings={"INPUT.MIN_SIZE_TEST": 96})
    assert larger.attention(coco.image(1))["cem"].shape == (96, 144)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--threshold", 50], "from 0 to 1"),
        (["--threshold", "nan"], "from 0 to 1"),
        (["--device", "gpu"], "MODEL.DEVICE"),
        (["--set", "INPUT.MIN_SIZE", 1], "Did you mean"),
        (["--set", "MODEL.RESNETS.RES5_DILATION", 1], "contradicts"),
        (["--set", "MODEL.CLASS_NAMES", "['one']"], "has 1 names"),
        (["--compare", "absent.pth"], "no such file"),
        (["--attention", "--no-pictures"], "--no-pictures"),
    ],
)
def test_a_bad_argument_stops_before_anything_is_written(coco, tmp_path, capsys, more, cause):
    args = ["predict", STORED, coco.folder, "--output", tmp_path / "out", *more]
    assert cause in refusal(capsys, args, main)
    assert not (tmp_path / "out").exists()


def test_weights_without_a_config_are_refused(tmp_path):
    torch.save({"model": torch.load(STORED)["model"]}, tmp_path / "bare.pth")
    with pytest.raises(InputError, match="no config"):
        Predictor.from_checkpoint(tmp_path / "bare.pth")


def test_bad_files_are_named_and_the_rest_get_their_own_pictures(coco, tmp_path, capsys):
    names = ["a/x.png", "a/x.JPG", "a/deep/x.png", "b/x.png", "b/é 图.png", "a/.hidden.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(coco.image(1), tmp_path / name)
    (tmp_path / "a/cut.png").write_bytes(coco.image(1).read_bytes()[:500])
    (tmp_path / "a/fake.mp4").write_text("no video")
    (tmp_path / "a/notes.txt").write_text("not an input")
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    inputs = [tmp_path / name for name in ("a", "b", "b/x.png", "absent.jpg")]
    before = {path: path.read_bytes() for path in tmp_path.glob("[ab]/*.*")}

    assert "is in use" in refusal(capsys, ["predict", STORED, *inputs, "--output", inputs[0]], main)
    args = ["predict", STORED, *inputs, "--threshold", 0, "--output", out := tmp_path / "out"]
    message = refusal(capsys, args, main)
    assert "3 skipped" in message
    assert all(name in message for name in ("cut.png", "fake.mp4", "absent.jpg"))
    pictures = {str(path.relative_to(out)) for path in out.rglob("*.jpg")}
    assert pictures == {"x.jpg", "x-2.jpg", "x-3.jpg", "deep/x.jpg", "é 图.jpg"}
    rows = json.loads((out / "predictions.json").read_text())
    assert {row["file_name"] for row in rows} == {str(tmp_path / name) for name in names[:5]}
    assert before == {path: path.read_bytes() for path in before}


def test_no_detections_are_an_empty_list_and_the_photo(coco, tmp_path):
    assert predict(coco.image(1), "--threshold", 1, output=tmp_path / "out") == []
    assert Image.open(tmp_path / "out/img1.jpg").size == (480, 320)


@pytest.mark.parametrize("as_rle", [False, True])
def test_a_mask_is_drawn_where_it_is(coco, as_rle):
    label = {**coco.annotations[0], "category_name": "$клин$"}
    mask = rasterised(label["segmentation"])
    if as_rle:
        label["segmentation"] = mask_util.encode(mask)
    picture = draw_objects(Image.open(coco.image(1)), [label])
    coloured = np.ptp(np.asarray(picture)[2::5, 2::5], axis=2) > 30
    assert coloured[mask > 0].all()
    assert coloured[mask == 0].mean() < 0.02


def write_video(path, coco, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 5, (96, 64))
    for number in range(frames):
        writer.write(cv2.imread(str(coco.image(number % 6 + 1))) // np.uint8([2, 1, 1]))
    writer.release()
    return path


def test_a_video_gives_a_video_and_rows_by_frame(predictor, coco, tmp_path, capsys):
    video = write_video(tmp_path / "clip.avi", coco, 8)
    rows = predict(video, "--threshold", 0, output=tmp_path / "out")
    assert {row["frame"] for row in rows} == set(range(8))
    first = predictor(next(iter(VideoReader(str(video))))[0])
    assert [row["score"] for row in rows if row["frame"] == 0] == first.scores.tolist()
    drawn = cv2.VideoCapture(str(tmp_path / "out/clip.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (8, 5)

    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    args = ["predict", STORED, video, "--output", tmp_path / "cut"]
    assert re.search("of its 8 frames|is damaged", refusal(capsys, args, main))


def test_memory_does_not_grow_with_the_number_of_images(coco, tmp_path):
    peaks = []
    for count in (1, 6, 24):  # the first fills caches
        video = write_video(tmp_path / f"{count}.avi", coco, count)
        large = ["--set", "INPUT.MIN_SIZE_TEST", 200, "--threshold", 0]
        args = ["predict", STORED, video, *large, "--output", tmp_path / str(count)]
        tracemalloc.start()
        main(list(map(str, args)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 6 * 200 * 300 * 3


def test_a_stop_keeps_the_results_so_far(coco, tmp_path):
    video = write_video(tmp_path / "long.avi", coco, 2000)
    args = [
        "predict",
        STORED,
        coco.image(1),
        video,
        "--threshold",
        "0",
        "--output",
        tmp_path / "out",
    ]
    run = subprocess.Popen([sys.executable, "-m", "acfpn_d2", *args], cwd=ROOT)
    while run.poll() is None and not (tmp_path / "out/img1.jpg").exists():
        time.sleep(0.05)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert 0 < len(json.loads((tmp_path / "out/predictions.json").read_text())) < 2000


def test_the_attention_maps_are_the_plain_equations(coco, tmp_path):
    predictor = Predictor.from_checkpoint(
        checkpoint_of("faster_rcnn_acfpn_R50", tmp_path), device="cpu"
    )
    photo = Image.open(coco.image(1)).crop((0, 0, 80, 64))  # padded to 96
    maps, backbone = predictor.attention(photo), predictor.model.backbone
    with torch.no_grad():
        images = predictor.model.preprocess_image([predictor.prepare(photo)]).tensor
        c5, am = backbone.bottom_up(images)["res5"], backbone.am
        context = plain.cem(backbone.cem, c5)
        cnam = plain.attention_gate(am.cnam.query(c5), am.cnam.key(c5), "avg")
        cxam = plain.attention_gate(am.cxam.query(context), am.cxam.key(context), "avg")
        responses = [context, context + cnam * am.value(context), plain.am(am, context, c5)]
    expected = [x.square().mean(1, keepdim=True).sqrt() for x in responses] + [cnam, cxam]
    assert list(maps) == ["cem", "cem+cnam", "cem+cnam+cxam", "cnam", "cxam"]
    for actual, small in zip(maps.values(), expected, strict=True):
        whole = torch.nn.functional.interpolate(small, scale_factor=16, mode="bilinear")
        torch.testing.assert_close(actual, whole[0, 0, :, :80], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "flags", "grid"),
    [
        ("mask_panet_acfpn_R50", ["--attention"], (4, 2)),
        ("retinanet_acfpn_R50", ["--attention", "--compare", STORED], (4, 2)),
        ("ablations/cem_only", ["--attention"], (2, 2)),
        ("keypoint_rcnn_acfpn_R50", ["--compare", STORED], (2, 1)),
        ("baselines/faster_rcnn_detnet59", ["--compare", STORED], (2, 1)),
    ],
)
def test_every_detector_predicts_and_is_drawn(name, flags, grid, coco, tmp_path):
    args = [coco.image(1), "--threshold", 0, *flags]
    rows = predict(*args, output=tmp_path / "out", checkpoint=checkpoint_of(name, tmp_path))
    assert ("keypoints" in rows[0], "segmentation" in rows[0]) == ("keyp" in name, "mask" in name)
    width, height = Image.open(tmp_path / "out/img1.jpg").size
    assert (round(width / 640), round(height / 459)) == grid


def test_a_baseline_has_no_attention_to_show(coco, tmp_path, capsys):
    checkpoint = checkpoint_of("baselines/faster_rcnn_fpn_R50", tmp_path)
    args = ["predict", checkpoint, coco.image(1), "--attention", "--output", tmp_path / "out"]
    assert "no attention" in refusal(capsys, args, main)


def test_configs_are_found_by_name():
    for name in ("cem_only", "ablations/cem_only", "configs/ablations/cem_only.yaml"):
        assert not get_config(name).MODEL.ACFPN.AM.CXAM
    with pytest.raises(InputError, match="Did you mean mask_rcnn_acfpn_R50"):
        get_config("mask_rcnn_acfpn_r50")
    with pytest.raises(InputError, match="mine/cem_only"):
        get_config("mine/cem_only.yaml")
