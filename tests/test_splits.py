"""The data's own splits, a held-out share, and several training sets."""

import shutil
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from acfpn_cli import train_main
from acfpn_d2 import InputError, register_dataset
from acfpn_d2.data import Classes, Dataset, read_dataset
from acfpn_d2.data.dataset import Annotation, Photo
from acfpn_d2.data.hold_out import hold_out
from acfpn_d2.data.samples import training_records
from acfpn_d2.training import Request, resolve

from . import label_files as tools
from .label_files import write
from .support import TINY, CocoFile, load, refusal, scores

SPLITS = {"train": [1, 2, 3], "valid": [4, 5], "test": [6]}


def roboflow_coco(coco, folder):
    for split, only in SPLITS.items():
        tools.coco_json(coco, folder / split, only)


def roboflow_voc(coco, folder):
    for split, only in SPLITS.items():
        tools.voc(coco, folder / split, only, beside=True)


def roboflow_yolo(coco, folder):
    for split, only in [*SPLITS.items()][:2]:
        names = tools.yolo_labels(
            coco, *(folder / split / n for n in ("images", "labels")), only=only
        )
    places = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(folder / "data.yaml", f"{places}nc: 3\nnames: {names}\ndownload: exit(1)\n")


def yolo_without_yaml(coco, folder):
    for split, only in SPLITS.items():
        names = tools.yolo_labels(
            coco, *(folder / n / split for n in ("images", "labels")), only=only
        )
    write(folder / "classes.txt", "\n".join(names))


def yolo_moved_from_windows(coco, folder):
    yolo_without_yaml(coco, folder)
    write(folder / "val.txt", "./images/valid/img4.png\nD:\\old\\images\\valid\\img5.png\n")
    text = "path: C:\\data\\old\ntrain: [images\\train]\nval: val.txt\ntest:\n"
    text += "names: [wedge, block, kite]"
    write(folder / "set.yml", text)


def voc_devkit(coco, folder):
    tools.voc(coco, root := folder / "VOCdevkit/VOC2007")
    lists = {
        "train": [1, 2, 3],
        "val": [4, 5],
        "trainval": range(1, 6),
        "test": [6],
        "kite_val": [1],
    }
    for name, numbers in lists.items():
        write(root / f"ImageSets/Main/{name}.txt", "".join(f"img{n}\n" for n in numbers))


def cvat_coco(coco, folder):
    for split, only in (("Train", SPLITS["train"]), ("Validation", SPLITS["valid"])):
        file = tools.coco_json(coco, folder / "images" / split, only)
        write(folder / f"annotations/instances_{split}.json", file.read_text())
        file.unlink()


def cvat_project(coco, folder):
    text = (file := tools.cvat(coco, folder) / "annotations.xml").read_text()
    for split, only in SPLITS.items():
        for name in (f"img{number}.png" for number in only):
            text = text.replace(f'name="{name}"', f'name="{name}" subset="{split}"')
            (folder / "images" / split).mkdir(exist_ok=True)
            (folder / "images" / name).rename(folder / "images" / split / name)
    file.write_text(text)


def plan_for(tmp_path, *train, config=TINY, **typed):
    typed = {f"DATASETS.{key.upper()}": value for key, value in typed.items()}
    typed |= {"DATASETS.TRAIN": list(map(str, train)), "OUTPUT_DIR": str(tmp_path / "run")}
    own = {"MODEL.MASK_ON": False} if config else {"MODEL.WEIGHTS": "", "MODEL.DEVICE": "cpu"}
    return resolve(Request(config, typed | own)).cfg


def numbers(records):
    return [int(Path(one["file_name"]).stem.removeprefix("img")) for one in records]


def trained_and_scored(cfg):
    scored = [number for name in cfg.DATASETS.TEST for number in numbers(DatasetCatalog.get(name))]
    return numbers(training_records(cfg)), scored


@pytest.mark.parametrize(
    "layout",
    [
        roboflow_coco,
        roboflow_voc,
        roboflow_yolo,
        yolo_without_yaml,
        yolo_moved_from_windows,
        voc_devkit,
        cvat_coco,
        cvat_project,
    ],
)
def test_the_datas_own_splits_are_used(coco, tmp_path, layout):
    layout(coco, folder := tmp_path / "export")
    assert trained_and_scored(plan_for(tmp_path, folder)) == ([1, 2, 3], [4, 5])
    assert trained_and_scored(plan_for(tmp_path, folder, test=[str(folder)])) == ([1, 2, 3], [4, 5])
    assert trained_and_scored(plan_for(tmp_path, f"{folder}#val")) == ([4, 5], [])
    assert numbers(read_dataset(folder).records())[:5] == [1, 2, 3, 4, 5]
    register_dataset("tests_val", folder, split="val")
    assert numbers(DatasetCatalog.get("tests_val")) == [4, 5]


def test_yolo_labels_that_share_their_images(coco, tmp_path):
    folder = tmp_path / "export"
    for split, only in SPLITS.items():
        names = tools.yolo_labels(coco, folder / "images", folder / "labels" / split, only=only)
    write(folder / "classes.txt", "\n".join(names))
    assert trained_and_scored(plan_for(tmp_path, folder)) == ([1, 2, 3], [4, 5])
    shutil.copytree(folder / "labels/train", folder / "old/train")
    with pytest.raises(InputError, match=r"img1\.png has two label files"):
        read_dataset(folder)


def test_a_run_inside_the_datas_folder_is_no_data(coco, tmp_path):
    folder = tools.voc(coco, tmp_path / "export")
    flags = ["--config-file", TINY, "--train-data", folder, "--val-split", 0.3, "--resume"]
    for steps in (1, 2):
        pairs = ["OUTPUT_DIR", folder / "run", "MODEL.MASK_ON", False, "SOLVER.MAX_ITER", steps]
        train_main(list(map(str, flags + pairs)))
    assert scores(folder / "run")["scored"]["steps"] == 2


def test_a_folder_of_trains_is_no_split(coco, tmp_path):
    tools.voc(coco, tmp_path / "export/train", [1, 2], beside=True)
    tools.voc(coco, tmp_path / "export/bus", [3], beside=True)
    assert trained_and_scored(plan_for(tmp_path, tmp_path / "export")) == ([1, 2, 3], [])


def test_voc_lists_and_labels_that_do_not_pair_up(coco, tmp_path):
    voc_devkit(coco, tmp_path / "export")
    file = write(
        tmp_path / "export/VOCdevkit/VOC2007/ImageSets/Main/train.txt", "# ours\nimg1\nimg2.png\n"
    )
    assert numbers(read_dataset(file).records()) == [1, 2]
    assert "none of the splits" in read_dataset(tmp_path / "export#train").warnings.render("")
    write(file, "img1\nimg9\n")
    with pytest.raises(InputError, match=r"train\.txt, line 2 lists 'img9'"):
        read_dataset(tmp_path / "export#train")


def test_sets_of_any_formats_train_as_one(coco, tmp_path):
    first = tools.voc(coco, tmp_path / "a", only=[1])  # it has no kite, and block comes first
    second = tools.coco_json(coco, tmp_path / "b", only=[2, 3, 4, 5, 6])
    cfg = plan_for(tmp_path, first, second, val_split=0.3)
    names, trained, held = cfg.MODEL.CLASS_NAMES, *trained_and_scored(cfg)
    assert (names, sorted(trained + held), len(held)) == (
        ["block", "wedge", "kite"],
        [*range(1, 7)],
        2,
    )
    for number, record in zip(trained, training_records(cfg), strict=True):
        given = (one for one in coco.annotations if one["image_id"] == number)
        expected = [coco.categories[one["category_id"] - 1]["name"] for one in given]
        assert [names[one["category_id"]] for one in record["annotations"]] == expected


def test_with_no_config_and_no_validation_data_a_fifth_is_held_out(tmp_path):
    file = CocoFile(tmp_path / "set", count=20).save()
    trained, held = trained_and_scored(plan_for(tmp_path, file, config=""))
    assert (len(held), sorted(trained + held)) == (4, list(range(1, 21)))
    assert not plan_for(tmp_path, file, config="", val_split=0).DATASETS.TEST
    assert not plan_for(tmp_path, file).DATASETS.TEST
    assert not plan_for(tmp_path, CocoFile(tmp_path / "few", 3).save(), config="").DATASETS.TEST


@pytest.mark.parametrize(
    ("count", "typed", "cause"),
    [
        (6, {"val_split": 20}, "under 1"),
        (6, {"val_split": 0.2, "test": ["x.json"]}, "Give one"),
        (1, {"val_split": 0.2}, "no image can be held out"),
    ],
)
def test_a_share_that_cannot_be(tmp_path, count, typed, cause):
    with pytest.raises(InputError, match=cause):
        plan_for(tmp_path, CocoFile(tmp_path / "set", count).save(), **typed)


def test_a_run_keeps_its_held_out_images_when_the_data_grows(tmp_path, capsys):
    coco, run = CocoFile(tmp_path / "set", count=30), tmp_path / "run"
    everything, pairs = (coco.images, coco.annotations), ["OUTPUT_DIR", str(run)]
    coco.images, coco.annotations = coco.images[:10], coco.annotations[:20]
    flags = ["--config-file", str(TINY), "--train-data", str(coco.save()), "--val-split", "0.3"]
    train_main([*flags, *pairs, "SOLVER.MAX_ITER", "1"])
    held, first = (run / "val_split.txt").read_text(), scores(run)
    assert len(held.splitlines()) == 3 and all(map(Path.is_file, map(Path, held.splitlines())))

    coco.images, coco.annotations = everything
    coco.save()
    train_main(["--eval-only", "--resume", *pairs])
    assert scores(run)["bbox"] == first["bbox"]
    train_main(["--resume", *pairs, "SOLVER.MAX_ITER", "2"])
    assert load(run / "model_final.pth")["iteration"] == 1
    assert (run / "val_split.txt").read_text() == held
    assert scores(run)["scored"]["data"][0]["held_out"] == first["scored"]["data"][0]["held_out"]
    assert "VAL_SPLIT was 0.3" in refusal(capsys, ["--resume", "--val-split", 0.5, *pairs])


@pytest.mark.parametrize("decode", [False, True])
def test_copies_of_an_image_stay_together(tmp_path, decode):
    coco = CocoFile(tmp_path / "set", count=24)
    for number in range(1, 24, 2):  # each has a twin: by its bytes, its name or its pixels
        first, twin = coco.image(number), coco.image(number + 1)
        if number % 3 == 0 and decode:
            Image.open(first).save(twin, compress_level=0)
        elif number % 3 == 1:
            shutil.copy(first, twin)
        else:
            for n, file in ((number, first), (number + 1, twin)):
                coco.images[n - 1]["file_name"] = name = f"a{number}_png.rf.{n:032}.png"
                file.rename(file.with_name(name))
    dataset = read_dataset(coco.save(), decode=decode)
    for share in (0.2, 0.5, 0.7):
        held = {photo.id for photo in hold_out("held", [dataset], share).photos}
        assert abs(len(held) - 24 * share) <= 1
        assert all((number in held) == (number + 1 in held) for number in range(1, 24, 2))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), min_size=2, max_size=40), st.floats(0.05, 0.9))
def test_every_class_is_on_both_sides_where_it_can_be(tmp_path_factory, kinds, share):
    folder = tmp_path_factory.mktemp("images")
    dataset = Dataset(folder, "", folder, classes=Classes(tuple("abcdef"), tuple(range(6))))
    for number, kind in enumerate(kinds):
        one = Annotation(kind, (0, 0, 5, 5), None, None, False)
        dataset.photos.append(
            Photo(number, str(write(folder / f"{number}.png", str(number))), 9, 9, [one])
        )
    held = {photo.id for photo in hold_out("held", [dataset], share).photos}
    assert {kinds[number] for number in held} == {kind for kind in kinds if kinds.count(kind) > 1}
    assert {kind for number, kind in enumerate(kinds) if number not in held} == set(kinds)
