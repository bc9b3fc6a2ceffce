"""Pixels reach the model with their contrast, and every page and frame is predicted."""

import struct
import subprocess
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin

from acfpn_d2 import InputError, Predictor
from acfpn_d2.data import Mapper, read_dataset, read_image
from acfpn_d2.data.drawing import draw_objects
from acfpn_d2.data.images import as_photo
from acfpn_d2.inference.video import VideoReader

from .support import checkpoint_of, tiny_config
from .test_predict import STORED, predict

SCENE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    ("gain", "offset"), [(257, 0), (256, 0), (64, 0), (16, 0), (4, 0), (1, 0), (3, 30000)]
)
def test_any_band_of_sixteen_bits_gives_the_scene(tmp_path, suffix, colour, gain, offset):
    scene = SCENE if colour else SCENE[..., 0]
    cv2.imwrite(path := str(tmp_path / f"deep{suffix}"), scene.astype(np.uint16) * gain + offset)
    actual = read_image(path).astype(int)
    assert abs((actual if colour else actual[..., 0]) - scene).max() <= 1


def test_a_hot_pixel_darkens_nothing_and_a_lone_object_stays(tmp_path):
    hot, lone = SCENE[..., 0].astype(np.uint16) * 16, np.full((200, 200), 30000, np.uint16)
    hot[0, 0], lone[5, 5] = 65535, 30040
    assert (
        abs(np.asarray(as_photo(Image.fromarray(hot)))[1:, :, 0] - 1.0 * SCENE[1:, :, 0]).max() <= 1
    )
    assert np.asarray(as_photo(Image.fromarray(lone)))[5, 4:6, 0].tolist() == [0, 255]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_shapes_on_a_transparent_ground_are_visible(tmp_path, mode, ink, ground):
    pixels = np.full((8, 8, 4), ink, np.uint8)
    pixels[..., 3], pixels[2:4, 2:4, 3] = 0, 255
    Image.fromarray(pixels).convert(mode).save(tmp_path / "ink.png")
    image = read_image(str(tmp_path / "ink.png"))
    assert (image[2, 2, 0], image[0, 0, 0]) == (ink, ground)


def test_training_and_prediction_share_the_rule_and_a_stored_checkpoint_keeps_its_own(tmp_path):
    Image.fromarray(np.full((64, 64), 4095, np.uint16)).save(path := tmp_path / "deep.png")
    checkpoints = {255: checkpoint_of("faster_rcnn_acfpn_R50", tmp_path), 16: STORED}
    for level, checkpoint in checkpoints.items():
        predictor = Predictor.from_checkpoint(checkpoint)
        assert predictor.read(path).getpixel((0, 0)) == (level,) * 3
        for is_train in (False, True):
            cfg = tiny_config("INPUT.KEEP_CONTRAST", predictor.cfg.INPUT.KEEP_CONTRAST)
            assert Mapper(cfg, is_train=is_train)({"file_name": str(path)})["image"].max() == level


def with_exif(path, tags):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    Image.fromarray(SCENE).save(path, exif=exif)
    return str(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_exif_is_read_as_far_as_it_is_legible(tmp_path):
    turned, mistyped = (0x0112, 3, 1, b"\x06"), (0x011A, 2, 3, b"72")  # a resolution as text
    assert read_image(with_exif(tmp_path / "a.jpg", [turned, mistyped])).shape == (60, 40, 3)
    for suffix in ("jpg", "png", "webp"):
        Image.fromarray(SCENE).save(path := tmp_path / f"b.{suffix}", exif=b"Exif\0\0broken!!")
        assert read_image(str(path)).shape == (40, 60, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_each_orientation_is_applied_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(SCENE).save(path := tmp_path / f"turned{suffix}", exif=exif)
    photo = as_photo(path)
    assert np.array_equal(photo, ImageOps.exif_transpose(Image.open(path)))
    assert as_photo(photo) == photo


def test_a_png_that_has_lost_its_palette_is_refused(tmp_path):
    Image.fromarray(SCENE).convert("P").save(path := tmp_path / "a.png")
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"PLTE") - 4] + content[content.index(b"IDAT") - 4 :])
    with pytest.raises(InputError, match="palette is missing"):
        as_photo(path)


def test_avif_is_read_through_the_plug_in(coco, tmp_path):
    code = (
        "import sys, pillow_avif, PIL.Image as I; I.open(sys.argv[1]).save(sys.argv[2], quality=95)"
    )
    subprocess.run([sys.executable, "-c", code, coco.image(1), tmp_path / "a.avif"], check=True)
    actual, expected = (read_image(str(path)) for path in (tmp_path / "a.avif", coco.image(1)))
    assert abs(actual - 1.0 * expected).mean() < 3


@pytest.mark.parametrize(
    ("stored", "written"),
    [
        ("vue été.png", "vue%20%C3%A9t%C3%A9.png"),
        ("vue été.png", "vue+%C3%A9t%C3%A9.png"),
        ("e\u0301te\u0301.png", "\u00e9t\u00e9.png"),
        ("Day/IMG.PNG", "day\\img.png"),
        ("100%25.png", "100%25.png"),
        ("a b.png", "http://host/data/a%20b.png"),
    ],
)
def test_file_names_match_however_they_are_spelt(coco, stored, written):
    (path := coco.folder / "images" / stored).parent.mkdir(exist_ok=True)
    coco.image(1).rename(path)
    coco.images[0]["file_name"] = written
    assert path.samefile(read_dataset(coco.save()).photos[0].path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp"])
def test_every_page_is_predicted(coco, tmp_path, suffix):
    first, *rest = (Image.open(coco.image(number)) for number in (1, 2, 3))
    first.save(path := tmp_path / f"stack.{suffix}", save_all=True, append_images=rest)
    rows = predict(path, "--threshold", 0, output=tmp_path / "out")
    predictor = Predictor.from_checkpoint(STORED, threshold=0)
    for number, found in enumerate(predictor(ImageSequence.all_frames(Image.open(path)))):
        assert [row["score"] for row in rows if row["frame"] == number] == found.scores.tolist()
    assert len(list((tmp_path / "out").glob("stack.*.jpg"))) == 3
    with pytest.raises(InputError, match="3 pages"):
        predictor(path)


def test_a_tiffs_overview_is_no_page(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(path := tmp_path / "map.tif", new=True) as file:
        for kind, step in ((0, 1), (1, 4)):
            Image.fromarray(SCENE[::step, ::step]).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert Image.open(path).n_frames == 2
    assert np.array_equal(Predictor.from_checkpoint(STORED).read(path), SCENE)


def bar(left):
    frame = np.zeros((64, 96, 3), np.uint8)
    frame[:, left % 80 : left % 80 + 16] = 255
    return frame


def write_video(path, times, codec="h264", frames=None, options=None, sound=0):
    index_first = {"movflags": "+faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=index_first) as file:
        step = times[1] - times[0]
        stream = file.add_stream(codec, Fraction(1 / step).limit_denominator(1001), options=options)
        stream.width, stream.height, stream.codec_context.time_base = 96, 64, Fraction(1, 30000)
        audio = file.add_stream("aac", 8000, layout="mono") if sound else None
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(frames[number] if frames else bar(7 * number))
            frame.pts, frame.time_base = round(time * 30000), Fraction(1, 30000)
            for packet in stream.encode(frame):
                file.mux(packet)
        file.mux(stream.encode())
        if audio:
            silence = np.zeros((1, 8000 * sound), np.float32)
            block = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            block.sample_rate = 8000
            file.mux([*audio.encode(block), *audio.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "times", "sound"),
    [
        ("fast.mp4", np.arange(12) / 119.947, 0),
        ("uneven.mp4", [0, 0.1, 0.2, 1.5, 1.6, 3], 0),
        ("long sound.mkv", np.arange(5) / 10, 3),
        ("camera.ts", np.arange(5) / 25, 0),
        ("camera.m2ts", np.arange(5) / 25, 0),
    ],
)
def test_a_sound_video_is_whole_and_its_result_keeps_its_times(tmp_path, name, times, sound):
    (tmp_path / "in").mkdir()
    video = write_video(tmp_path / "in" / name, times, sound=sound)
    rows = predict(video.parent, "--threshold", 0, output=tmp_path / "out")
    assert {row["frame"] for row in rows} == set(range(len(times)))
    with av.open(str(tmp_path / "out" / video.with_suffix(".mp4").name)) as result:
        frames, codec = list(result.decode()), result.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert [frame.time for frame in frames] == pytest.approx(times, abs=2e-3)


def test_a_video_that_was_trimmed_by_copying_is_sound(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", np.arange(40) / 10)
    with av.open(str(whole)) as source, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(source.streams[0])
        for packet in (packet for packet in source.demux() if packet.dts is not None):
            shift = round(2 / float(packet.time_base))  # these are kept only to decode the rest
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            cut.mux(packet)
    assert len(list(VideoReader(str(tmp_path / "cut.mp4")))) == 20


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
@pytest.mark.parametrize("kept", [0.6, 0.97])
def test_a_cut_video_is_always_called_broken(tmp_path, name, kept):
    noise = list(np.random.default_rng(0).integers(0, 255, (200, 64, 96, 3), np.uint8))
    video = write_video(tmp_path / name, np.arange(200) / 10, frames=noise)
    video.write_bytes(video.read_bytes()[: int(kept * video.stat().st_size)])
    with pytest.raises(InputError, match=r"breaks off|damaged"):
        list(VideoReader(str(video)))


def test_interlaced_frames_have_no_stripes(tmp_path):
    woven = [bar(16 * n) for n in range(4)]
    for number, frame in enumerate(woven):
        frame[1::2] = bar(16 * number + 8)[1::2]
    options = {"flags": "+ildct+ilme", "x264-params": "tff=1", "crf": "5"}
    video = write_video(tmp_path / "tape.mts", np.arange(4) / 25, frames=woven, options=options)
    frames = [np.asarray(photo)[4:-4].astype(int) for photo, _ in VideoReader(str(video))]
    assert len(frames) == 4
    assert max(abs(np.diff(frame, axis=0)).mean() for frame in frames[1:-1]) < 5  # woven: 42


def test_the_strongest_label_is_drawn_on_top():
    photo, box = Image.new("RGB", (480, 480)), [50, 50, 200, 200]
    strong = {"bbox": box, "score": 0.9, "category_name": "the strong one"}
    weak = {"bbox": [50, 50, 100, 100], "score": 0.2, "category_name": "weak"}
    alone, both = (
        np.asarray(draw_objects(photo, objects)) for objects in ([strong], [strong, weak])
    )
    assert np.array_equal(alone[:50], both[:50])
