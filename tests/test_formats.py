"""Labels in every format: the same objects, each format's corner cases, and what is refused."""

import base64
import csv
import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_util
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json
from PIL import Image
from pycocotools.coco import COCO

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, register_dataset
from acfpn_d2.data import read_dataset

from . import label_files as tools
from .label_files import write
from .support import HEIGHT, TINY, WIDTH, CocoFile, load, refusal


@pytest.fixture
def source(tmp_path):
    """With a background image, and classes in the order of their names, as VOC has no other."""
    coco = CocoFile(tmp_path / "source")
    for category, name in zip(coco.categories, ["007", "no", "ü & <x>"], strict=True):
        category["name"] = name
    coco.annotations = [one for one in coco.annotations if one["image_id"] != 4]
    return coco


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my set #1"


def objects(data, masks=False):
    dataset = read_dataset(data)

    def described(one):
        return dataset.classes.names[one.class_index], one.box, masks and one.mask

    return [
        (Path(photo.path).name, photo.width, photo.height, *map(described, photo.annotations))
        for photo in dataset.photos
    ]


def problem(data):
    with pytest.raises(InputError) as error:
        read_dataset(data)
    return str(error.value)


def edit(file, old, new):
    text = file.read_text("utf-8")
    assert old in text
    file.write_text(text.replace(old, new, 1), "utf-8")


def pixels(annotation):
    mask = annotation.mask
    if not isinstance(mask, dict):
        mask = mask_util.merge(mask_util.frPyObjects([list(p) for p in mask], HEIGHT, WIDTH))
    return mask_util.decode(mask).astype(bool)


@pytest.mark.parametrize("writer", tools.WRITERS)
def test_every_format_gives_the_same_objects_as_a_file_or_a_folder(source, folder, writer):
    masks = writer in tools.WITH_MASKS
    data, expected = writer(source, folder), objects(source.save(), masks)
    assert objects(data, masks) == objects(folder, masks) == expected
    assert not read_dataset(data).warnings


@pytest.mark.parametrize("writer", tools.WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(source, folder, writer, encoding):
    clean = objects(data := writer(source, folder))
    for file in list(folder.rglob("*.*")):
        if file.is_file() and file.suffix != ".png":
            file.write_text(file.read_text("utf-8") + " \n\n", encoding, newline="\r\n")
            write(file.with_name(f"._{file.name}"), "macOS's")
    assert objects(data) == objects(folder) == clean


def test_every_format_trains_to_the_same_weights(source, tmp_path):
    def trained(writer, masks):
        data = writer(source, tmp_path / f"{writer.__name__}{masks}")
        run = tmp_path / f"run_{writer.__name__}{masks}"
        pairs = ["OUTPUT_DIR", run, "SOLVER.MAX_ITER", 2, "MODEL.MASK_ON", masks, "SEED", 0]
        train_main(list(map(str, ["--config-file", TINY, "--train-data", data, *pairs])))
        return load(run / "model_final.pth")["model"]

    expected = {masks: trained(tools.coco_json, masks) for masks in (False, True)}
    for writer in tools.WRITERS[1:]:
        masks = writer in tools.WITH_MASKS
        torch.testing.assert_close(trained(writer, masks), expected[masks], rtol=0, atol=0)


@pytest.mark.parametrize("writer", [tools.voc, tools.yolo_yaml, tools.labelme_embedded])
def test_convert_writes_what_detectron2_and_pycocotools_load(source, folder, tmp_path, writer):
    data, output = writer(source, folder), tmp_path / "out" / "all.json"
    main(["convert", str(data), "--output", str(output)])
    assert [one[1:] for one in objects(output, True)] == [one[1:] for one in objects(data, True)]
    assert len(COCO(output).anns) == 10
    register_dataset("tests_train", data)
    for ours, stock in zip(
        DatasetCatalog.get("tests_train"),
        load_coco_json(str(output), str(output.parent), f"tests_{tmp_path.name}"),
        strict=True,
    ):
        assert Path(stock["file_name"]).read_bytes() == Path(ours["file_name"]).read_bytes()
        assert "acfpn-embedded" not in stock["file_name"]
        assert stock["annotations"] == ours["annotations"]


def test_convert_joins_sets_and_overwrites_nothing(source, tmp_path, capsys):
    first = tools.voc(source, tmp_path / "a", only=[1])
    second = tools.coco_json(source, tmp_path / "b", only=[2, 3])
    main(args := ["convert", str(first), str(second), "--output", str(tmp_path / "all.json")])
    assert objects(tmp_path / "all.json") == objects(source.save())[:3]
    assert json.loads((tmp_path / "all.json").read_text())["images"][0]["file_name"][:2] == "a/"
    assert "new file" in refusal(capsys, args, main)


def test_spellings_of_a_class(source, folder, capsys):
    tools.voc(source, folder)
    edit(folder / "Annotations/img2.xml", "ü &amp;", "u\u0308\xa0 &amp;")
    assert objects(folder) == objects(source.save())
    edit(folder / "Annotations/img1.xml", ">no<", ">No<")
    main(["check-data", str(folder)])
    assert "'No' and 'no' are two classes" in capsys.readouterr().out


def test_vias_table_as_a_spreadsheet_saves_it(source, folder):
    clean = objects(file := tools.via_csv(source, folder))
    header, *rows = csv.reader(file.read_text("utf-8").splitlines())
    with file.open("w", newline="", encoding="utf-8") as stream:
        table = csv.writer(stream, delimiter=";", lineterminator="\r")
        table.writerows([["My labels"], [name.upper() for name in header], *rows, ["", "", "", ""]])
    assert objects(file) == clean


def test_a_folder_with_two_formats_is_refused_until_one_is_named(source, folder):
    tools.voc(source, folder, beside=True)
    tools.labelme(source, folder)
    assert all(word in problem(folder) for word in ("voc (img1.xml)", "labelme (img1.json)", "#"))
    assert objects(f"{folder}#voc") == objects(f"{folder}#labelme")
    assert "no split 'val'" in problem(f"{folder}#voc#val")
    assert "neither a split nor a format" in problem(f"{folder}#voc#typo")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("set.zip", "Unpack"),
        ("a.xml", "not a label file"),
        ("a.yaml", "no `names`"),
        ("", "no labels"),
    ],
)
def test_what_is_no_label_file(folder, name, cause):
    write(folder / (name or "notes.md"), "<x/>")
    assert cause in problem(folder / name)


@pytest.mark.parametrize(
    ("writer", "file"), [(tools.voc, "Annotations/img2.xml"), (tools.labelme, "img2.json")]
)
def test_a_label_file_that_is_empty_or_lost_is_not_passed_over(source, folder, writer, file):
    writer(source, folder)
    write(folder / file, "")
    assert file in problem(folder)
    (folder / file).unlink()
    dataset = read_dataset(folder)
    assert len(dataset.photos) == 5
    assert "img2.png" in dataset.warnings.render("")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("3 .5 .5 .1 .1", "has the class 3, but classes.txt has 3"),
        ("0.5 .5 .5 .1 .1", "has the class 0.5"),
        ("cat .5 .5 .1 .1", "has 'cat' in place of a number"),
        ("0 .5 nan .1 .1", "has 'nan' in place"),
        ("0 40 30 10 10", "has 40, outside 0 to 1"),
        ("0 .5 .5 .1", "has 3 numbers"),
        ("0 .5 .5 .1 .1 .93", "has 5 numbers"),
        ("0 .5 .5 0 .1", "has a bbox of zero size"),
        ("0 .5 .5 -.05 .1", "has the bbox"),
        ("0 .1 .1 .2 .1 .3 .1", "has a segmentation without three points"),
    ],
)
def test_a_bad_yolo_line_is_named(source, folder, line, cause):
    tools.yolo_classes(source, folder)
    write(folder / "labels/img2.txt", f"0 .5 .5 .1 .1\n\n{line}\n")
    assert f"labels/img2.txt, line 3 {cause}" in problem(folder)


def test_yolo_in_other_spellings(source, folder):
    tools.yolo_classes(source, folder)
    (folder / "labels/img1.txt").unlink()
    write(folder / "labels/IMG1.TXT", "1.0\t0,5  5e-1 0,25 0.5\n2 0.95 0.5 0.2 0.5")
    boxes = [one[:2] for one in objects(folder)[0][3:]]
    assert boxes == [("no", (36, 16, 24, 32)), ("ü & <x>", (81.6, 16, 14.4, 32))]
    for part in ("labels", "images", "classes.txt"):
        assert objects(folder / part) == objects(folder)


def test_yolo_files_that_do_not_pair_up(source, folder):
    tools.yolo_classes(source, folder)
    write(folder / "labels/lost.txt", "0 .5 .5 .1 .1")
    assert "lost.txt" in read_dataset(folder).warnings.render("")
    Image.open(folder / "images/img1.png").save(folder / "images/img1.jpg")
    assert "img1.txt fits both" in problem(folder)
    write(folder / "classes.txt", "a\n\nb\n")
    assert "line 2 has no name" in problem(folder)
    (folder / "classes.txt").unlink()
    assert "classes.txt" in problem(folder)


def test_a_yaml_file_whose_images_have_no_labels_or_are_not_there(source, folder):
    data = tools.yolo_yaml(source, folder)
    single = write(folder / "one.yaml", data.read_text().replace("/all", "/all/img2.png"))
    assert objects(single) == objects(data)[1:2]
    shutil.rmtree(folder / "labels")
    assert "none of its 6 images has a label file" in problem(data)
    edit(data, "images/all", "images/none")
    assert "images/none" in problem(data)


def test_voc_corner_cases(source, folder):
    file = tools.voc(source, folder) / "Annotations/img1.xml"
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format

    def first(inside):
        named = "<filename>img2.png</filename>"  # stale, as after a renaming
        write(file, f"<annotation>{named}\n<object><name> a </name>{inside}</object></annotation>")
        photo = read_dataset(folder).photos[0]
        assert photo.path.endswith("img1.png")
        (one,) = photo.annotations
        return one

    assert first(box(1, 1, 1, 1)).box == (0, 0, 1, 1)
    assert first(box(0, "5.0", 97, 20)).box == (0, 4, 96, 16)
    assert first(box(2.5, 5, 10, 20)).box == (2.5, 5, 7.5, 15)
    part = f"<part><name>head</name>{box(2, 2, 3, 3)}</part>"
    assert first(part + box(1, 1, 9, 9)).box == (0, 0, 9, 9)
    assert first("<difficult>1</difficult>" + box(1, 1, 9, 9)).crowd
    corners = "<x1>0</x1><y1>0</y1><x2>9</x2><y2>0</y2><x3>9</x3><y3>9</y3>"
    assert list(first(f"{box(1, 1, 9, 9)}<polygon>{corners}</polygon>").mask[0]) == [
        0,
        0,
        9,
        0,
        9,
        9,
    ]
    for inside, cause in (
        (box(9, 1, 1, 9), "ends before it starts"),
        (box(0.1, 0.1, 0.5, 0.5), "fractions"),
        (box(200, 1, 209, 9), "outside its image"),
        ("<robndbox/>", "0 <bndbox>"),
    ):
        with pytest.raises(InputError, match=f"img1.xml, line 2 .*{cause}"):
            first(inside)


@pytest.mark.parametrize(
    "head", ['[<!ENTITY a "cat">]', '[<!ENTITY a SYSTEM "secret.txt">]', 'SYSTEM "secret.txt"']
)
def test_xml_expands_no_entities(source, folder, head):
    file = tools.voc(source, folder) / "Annotations/img1.xml"
    edit(file, "<annotation>", f"<!DOCTYPE annotation {head}><annotation>")
    edit(file, "007", "&a;")
    assert "img1.xml has the XML entity 'a'" in problem(folder)


def test_labelme_shapes_and_groups(source, folder):
    content = json.loads((file := tools.labelme(source, folder) / "img1.json").read_text())
    Image.fromarray(np.eye(4, 6, dtype=bool)).save(png := io.BytesIO(), "PNG")
    brush = {"shape_type": "mask", "mask": base64.b64encode(png.getvalue()).decode()}
    content["shapes"] = [
        {"label": "a", "shape_type": "rectangle", "points": [[30, 20], [10, 5]]},
        {"label": "a", "shape_type": "circle", "points": [[50, 30], [56, 38]]},
        {"label": "a", "points": [[0, 0], [8, 0], [8, 8]], "group_id": 0},
        {"label": "b", "points": [[0, 0], [8, 0], [8, 8]], "group_id": 0},
        {"label": "a", "points": [[20, 0], [28, 0], [28, 9]], "group_id": 0},
        {"label": "b", "points": [[70, 40], [75, 43]], "group_id": 0, **brush},
        {"label": "__ignore__", "points": [[0, 0], [8, 0], [8, 8]]},
    ]
    dataset = read_dataset(write(file, content))
    _, circle, _, mixed = found = dataset.photos[0].annotations
    assert [one.box for one in found[:3]] == [(10, 5, 20, 15), (40, 20, 20, 20), (0, 0, 28, 9)]
    assert pixels(circle).sum() == pytest.approx(100 * math.pi, rel=0.03)
    assert (pixels(mixed)[40:44, 70:76] == np.eye(4, 6)).all() and pixels(mixed)[1, 6]
    assert "shape 7 is labelled __ignore__" in dataset.warnings.render("")
    content["shapes"][1]["shape_type"] = "line"
    assert "img1.json, shape 2 is of the kind 'line'" in problem(write(file, content))


def test_a_renamed_labelme_file_keeps_its_embedded_picture(source, folder):
    tools.labelme_embedded(source, folder)
    shutil.copy(source.image(2), folder / "other.png")
    edit(folder / "img1.json", "img1.png", "other.png")
    assert Path(read_dataset(folder).photos[0].path).read_bytes() == source.image(1).read_bytes()


def test_via_shapes_and_classes(source, folder):
    def read(regions, choice=""):
        given = [{"shape_attributes": shape, "region_attributes": own} for shape, own in regions]
        write(file, {"x": {"filename": "img1.png", "regions": given}})
        dataset = read_dataset(f"{file}{choice}")
        return dataset.classes.names, [one.box for one in dataset.annotations()], dataset

    file, rect = (
        tools.via_1(source, folder),
        {"name": "rect", "x": 1, "y": 2, "width": 3, "height": 4},
    )
    circle = {"name": "circle", "cx": 20, "cy": 20, "r": 5}
    ellipse = {"name": "ellipse", "cx": 40, "cy": 30, "rx": 20, "ry": 4, "theta": math.pi / 4}
    names, boxes, dataset = read([(rect, {}), (circle, {}), (ellipse, {"note": ""})])
    assert (names, boxes[:2]) == (("object",), [(1, 2, 3, 4), (15, 15, 10, 10)])
    slanted = pixels(dataset.photos[0].annotations[2])
    assert slanted[40, 50] and not slanted[20, 50]

    assert read([(rect, {"class": {"dog": True, "cat": False}, "note": "x"})])[0] == ("dog",)
    assert read([(rect, {"name": "Plato", "type": "human"})], "#type")[0] == ("human",)
    for regions, cause in (
        ([(rect, {"name": "Plato", "type": "human"})], "#ATTRIBUTE"),
        ([(rect, {"class": "a"}), (circle, {})], "region 2 of img1.png has no class"),
        ([(rect, {"class": {"a": True, "b": True}})], "several classes"),
        ([({"name": "polyline"}, {})], "region 1 of img1.png is of the kind 'polyline'"),
    ):
        with pytest.raises(InputError, match=cause):
            read(regions)


def test_cvat_shapes(source, folder):
    def read(shapes):
        image = f'<image name="img1.png" width="{WIDTH}" height="{HEIGHT}">\n{shapes}</image>'
        write(folder / "annotations.xml", f"<annotations>{image}</annotations>")
        return read_dataset(folder).photos[0].annotations

    tools.cvat(source, folder)
    turned, ellipse, brush, group = read(
        '<box label="a" xtl="20" ytl="20" xbr="40" ybr="30" rotation="90"/><tag label="day"/>'
        '<ellipse label="a" cx="50" cy="30" rx="8" ry="4"/>'
        '<mask label="a" rle="1, 3, 2" left="5" top="7" width="3" height="2"/>'
        '<polygon label="a" points="0,0;4,0;4,4" group_id="1"/>'
        '<polygon label="a" points="9,0;12,0;12,6" group_id="1"/>'
    )
    assert (turned.box, ellipse.box, group.box) == (
        (25, 15, 10, 20),
        (42, 26, 16, 8),
        (0, 0, 12, 6),
    )
    assert np.argwhere(pixels(brush)).tolist() == [[7, 6], [7, 7], [8, 5]]
    with pytest.raises(InputError, match="line 2 is of the kind 'cuboid'"):
        read('<cuboid label="a"/>')
    write(folder / "annotations.xml", "<annotations><track/></annotations>")
    assert "CVAT for images" in problem(folder)


def test_label_studio_shapes_and_tasks(source, folder):
    tasks = json.loads((file := tools.label_studio(source, folder)).read_text())
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    box = {"x": 50, "y": 25, "width": 25, "height": 12.5, "rotation": 90}
    tasks[0]["annotations"][0]["result"] = [
        {"id": "r", **size, "value": box},
        {"id": "r", **size, "value": {**box, "labels": ["a"]}},
        {"id": "c", "value": {"choices": ["day"]}},
    ]
    tasks[0]["data"]["image"] = "/data/local-files/?d=photos%2Fimg1.png"
    tasks[1]["annotations"][0]["was_cancelled"] = True
    dataset = read_dataset(write(file, tasks))
    assert [one.box for one in dataset.photos[0].annotations] == [(40, 16, 8, 24)]
    assert len(dataset.photos) == 5
    assert "task 2 has no annotation" in dataset.warnings.render("")
    tasks[2]["annotations"] *= 2
    assert "task 3 has 2 annotations" in problem(write(file, tasks))

    short = {"image": "s3://b/img1.png?sig=1", "label": [{**box, **size, "rectanglelabels": ["a"]}]}
    assert objects(write(file, [short]))[0][3][:2] == ("a", (40, 16, 8, 24))
