"""Finding and decoding a dataset's files, and the check-data command."""

import shutil

import numpy as np
import pycocotools.mask as mask_util
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from acfpn_cli import main
from acfpn_d2 import InputError
from acfpn_d2.data import read_dataset, read_image
from acfpn_d2.data.masks import read_mask

from .support import refusal


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("train.json", "."),
        ("train.json", "images"),
        ("train.json", "train"),
        ("annotations/train.json", "train"),
        ("annotations/instances_train2017.json", "train2017"),
        ("annotations/instances_train.json", "images/train"),
        ("annotations/image_info_test-dev2017.json", "test2017"),
        ("annotations/instances_default.json", "images"),
    ],
)
def test_images_are_found_in_the_usual_places(coco, tmp_path, labels, images):
    shutil.move(coco.folder / "images", tmp_path / "aside")
    shutil.copytree(tmp_path / "aside", coco.folder / images, dirs_exist_ok=True)
    assert read_dataset(coco.save(labels)).image_root == coco.folder / images


def test_images_elsewhere_need_their_folder(coco, tmp_path):
    shutil.move(coco.folder / "images", tmp_path / "aside")
    with pytest.raises(InputError, match=r"(?s)img1.png.*--train-images"):
        read_dataset(coco.save())
    assert len(read_dataset(coco.save(), tmp_path / "aside").photos) == 6


def test_two_folders_with_the_same_names_must_hold_the_same_images(coco):
    shutil.copytree(coco.folder / "images", coco.folder, dirs_exist_ok=True)
    assert len(read_dataset(coco.save()).photos) == 6
    Image.new("L", (96, 64)).save(coco.folder / "img2.png")
    with pytest.raises(InputError, match="different images"):
        read_dataset(coco.save())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not valid JSON"),
        (b'{"images": [{"id"', "not valid JSON"),
        (b'{"images": "caf\xe9"}', "UTF-8"),
        (b"[]", '"images"'),
        (b'{"images": [{}]}', '"categories"'),
        (b'{"images": [{}], "categories": [{}], "annotation": []}', '"annotation" but no'),
    ],
)
def test_a_file_that_is_not_coco_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "labels.json").write_bytes(content)
    with pytest.raises(InputError, match=f"labels.json.*{message}"):
        read_dataset(tmp_path / "labels.json")


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_a_cut_file_is_found_without_decoding_every_image(coco, file_format):
    Image.open(coco.image(1)).save(coco.image(2), file_format)
    whole = coco.image(2).read_bytes()
    coco.image(2).write_bytes(whole + b"a camera's trailer")
    assert len(read_dataset(coco.save(), decode=False).photos) == 6
    coco.image(2).write_bytes(whole[:-300])
    with pytest.raises(InputError, match=r"img2\.png"):
        read_dataset(coco.save(), decode=False)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("decode", [True, False])
def test_a_sideways_file_is_upright_in_the_check_and_in_training(coco, file_format, decode):
    upright, exif = Image.open(coco.image(1)), Image.Exif()
    exif[0x0112] = 6
    expected = np.array(upright, dtype=float)
    upright.transpose(Image.Transpose.ROTATE_90).save(
        coco.image(1), file_format, exif=exif, quality=98
    )
    assert not read_dataset(coco.save(), decode=decode).warnings
    assert abs(read_image(str(coco.image(1)), "RGB") - expected).mean() < 3


def test_channels_come_in_the_order_asked_for(tmp_path):
    Image.new("RGB", (2, 2), (10, 20, 30)).save(tmp_path / "a.png")
    assert read_image(str(tmp_path / "a.png"))[0, 0].tolist() == [30, 20, 10]
    assert read_image(str(tmp_path / "a.png"), "RGB")[0, 0].tolist() == [10, 20, 30]


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from([0.0001, 0.01, 0.5]),
    st.integers(0, 99),
)
def test_any_compressed_mask_is_read_back(height, width, flip_chance, seed):
    flips = np.random.default_rng(seed).random(height * width) < flip_chance
    mask = (flips.cumsum() % 2).astype(np.uint8).reshape((height, width), order="F")
    mask[-1, -1] = 1
    text = mask_util.encode(mask)["counts"].decode()
    rle, _ = read_mask({"size": [height, width], "counts": text}, width, height)
    assert np.array_equal(mask_util.decode(rle), mask)


def test_check_data_summarises_and_draws(coco, tmp_path, capsys):
    coco.categories[0]["name"] = "007"
    coco.categories[1]["name"] = r"$5 \or$ 6"
    coco.annotations[0].update(segmentation=[], iscrowd=1)
    main(
        [
            "check-data",
            str(coco.save()),
            "--masks",
            "--draw",
            str(tmp_path / "seen"),
            "--samples",
            "2",
        ]
    )
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "6 images, 12 objects, 3 classes" in lines[0]
    assert "007 4 3 3 0 0 1" in lines
    assert [Image.open(path).width for path in (tmp_path / "seen").iterdir()] == [480, 480]
    again = ["check-data", coco.save(), "--draw", tmp_path / "seen"]
    assert "in use" in refusal(capsys, again, main)


def test_check_data_fails_on_a_problem(coco, capsys):
    coco.annotations[0]["segmentation"] = []
    assert "annotation 1 (img1.png)" in refusal(
        capsys, ["check-data", coco.save(), "--masks"], main
    )
