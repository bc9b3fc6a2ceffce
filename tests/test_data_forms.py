"""One dataset as tools export it and as people break it."""

import json
import shutil

import numpy as np
import pycocotools.mask as mask_util
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

from acfpn_d2 import InputError
from acfpn_d2.data import Mapper, read_dataset
from acfpn_d2.training import Request, resolve

from .support import CLASSES, HEIGHT, WIDTH, CocoFile, config_for, perfect_scores, rasterised


def each(records, key, change):
    def mutate(coco):
        for record in getattr(coco, records):
            record[key] = change(record[key])

    return mutate


def without(records, *keys):
    return lambda coco: [record.pop(key) for record in getattr(coco, records) for key in keys]


def first(records, **values):
    return lambda coco: getattr(coco, records)[0].update(values)


def both(*mutations):
    return lambda coco: [mutate(coco) for mutate in mutations]


def image_ids(change):
    return both(each("images", "id", change), each("annotations", "image_id", change))


def category_ids(change):
    return both(each("categories", "id", change), each("annotations", "category_id", change))


def boxes(change):
    return each("annotations", "bbox", lambda box: change(*box))


def masks(change):
    return each("annotations", "segmentation", change)


def resaved(change, **options):
    return lambda coco: change(Image.open(coco.image(1))).save(coco.image(1), **options)


def turned(orientation, stored_as=None):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return resaved(lambda image: image.transpose(stored_as) if stored_as else image, exif=exif)


def compressed(polygons):
    rle = mask_util.encode(rasterised(polygons))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def uncompressed(polygons):
    edges = np.flatnonzero(np.diff(rasterised(polygons).ravel("F"), prepend=0, append=2))
    return {"size": [HEIGHT, WIDTH], "counts": np.diff(edges, prepend=0).tolist()}


def in_subfolder(coco):
    (coco.folder / "images/day 1").mkdir()
    shutil.move(coco.image(1), coco.folder / "images/day 1")
    coco.images[0]["file_name"] = "day 1\\img1.png"


def with_heading(name):
    def mutate(coco):
        for category in coco.categories:
            category["supercategory"] = name
        coco.categories.insert(0, {"id": 0, "name": name, "supercategory": "none"})

    return mutate


def cut_short(file_format):
    def mutate(coco):
        resaved(lambda image: image, format=file_format)(coco)
        content = coco.image(1).read_bytes()
        coco.image(1).write_bytes(content[: len(content) * 2 // 3])

    return mutate


def sixteen_bit(image):
    return Image.fromarray(np.array(image.convert("L"), dtype=np.uint16) * 257)


BRUSH = {"iscrowd": 1, "attributes": {"occluded": False}}
no_masks = without("annotations", "segmentation")

SAME = {
    "clean": both(),
    "bare annotations": without("annotations", "iscrowd", "area", "id"),
    "no boxes": without("annotations", "bbox"),
    "no sizes": without("images", "width", "height"),
    "zero sizes": both(each("images", "width", lambda _: 0), each("images", "height", lambda _: 0)),
    "zero areas": each("annotations", "area", lambda _: 0),
    "zero boxes": boxes(lambda *_: [0, 0, 0, 0]),
    "numbers as text": both(
        each("images", "width", str),
        each("annotations", "area", str),
        each("annotations", "iscrowd", str),
        boxes(lambda *box: list(map(str, box))),
        masks(lambda polygons: [list(map(str, polygons[0]))]),
    ),
    "iscrowd false": each("annotations", "iscrowd", bool),
    "annotation ids from 0": each("annotations", "id", lambda n: n - 1),
    "annotation ids repeat": each("annotations", "id", lambda n: n % 2),
    "image ids from 0": image_ids(lambda n: n - 1),
    "image ids as text": image_ids("photo-{}".format),
    "image ids of both types": image_ids(lambda n: n if n % 2 else str(n)),
    "image ids past 64 bits": image_ids(lambda n: n if n == 1 else 2**63 + n),
    "references as text": each("annotations", "image_id", str),
    "references as floats": each("annotations", "category_id", float),
    "category ids from 0": category_ids(lambda n: n - 1),
    "category ids as text": category_ids(lambda n: str(n + 8)),
    "category ids as words": category_ids(lambda n: CLASSES[n - 1]),
    "lists in reverse": lambda coco: (coco.images.reverse(), coco.categories.reverse()),
    "a record twice": lambda coco: coco.images.append(coco.images[0]),
    "a heading category": with_heading("shapes"),
    "a heading named as a class": with_heading("kite"),
    "padded names": each("categories", "name", " {} ".format),
    "flat polygons": masks(lambda polygons: polygons[0]),
    "polygons of points": masks(lambda polygons: np.reshape(polygons, (1, -1, 2)).tolist()),
    "a stray two-point polygon": masks(lambda polygons: [[1, 1, 2, 2], *polygons]),
    "compressed RLE": masks(compressed),
    "uncompressed RLE": masks(uncompressed),
    "CVAT's brush": both(
        masks(uncompressed), lambda coco: [one.update(BRUSH) for one in coco.annotations]
    ),
    "each label twice": lambda coco: coco.annotations.extend(list(coco.annotations)),
    "the image's area": each("annotations", "area", lambda _: WIDTH * HEIGHT),
    "backslashes": in_subfolder,
    "paths of another machine": each("images", "file_name", r"C:\Users\me\photos\{}".format),
    "grey": resaved(lambda image: image.convert("L")),
    "palette": resaved(lambda image: image.convert("L").convert("P")),
    "alpha": resaved(lambda image: image.convert("RGBA")),
    "CMYK TIFF": resaved(lambda image: image.convert("CMYK"), format="TIFF"),
    "16-bit PNG": resaved(sixteen_bit),
    "16-bit TIFF": resaved(sixteen_bit, format="TIFF"),
    "stored sideways": turned(6, Image.Transpose.ROTATE_90),
}

REFUSED = {
    "unknown category": (first("annotations", category_id=9), "annotation 1 .*category_id 9"),
    "unknown image": (first("annotations", image_id=99), "annotation 1 .*image_id 99"),
    "two images with one id": (first("images", id=2), "image id 2 .*img1.png and img2.png"),
    "one file twice": (first("images", file_name="img2.png"), "both the file .*img2.png"),
    "no image id": (first("images", id=None), "img1.png.* no id"),
    "no file name": (first("images", file_name=None), "no file_name"),
    "two classes with one name": (first("categories", name="kite"), "repeats the name 'kite'"),
    "corner boxes": (boxes(lambda x, y, w, h: [x, y, x + w, y + h]), r"bbox .*\[x1, y1, x2"),
    "corner boxes alone": (
        both(no_masks, boxes(lambda x, y, w, h: [x, y, x + w, y + h])),
        r"bbox .*\[x1, y1, x2",
    ),
    "centre boxes": (boxes(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]), "bbox .*centre"),
    "centre boxes alone": (
        both(
            lambda coco: [coco.add_object(n, 0, [70, 40, 20, 20]) for n in (1, 2)],
            no_masks,
            boxes(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]),
        ),
        "bbox .*centre",
    ),
    "y first": (both(no_masks, boxes(lambda x, y, w, h: [y, x, h, w])), r"bbox .*\[y, x"),
    "fractions": (boxes(lambda *box: [side / WIDTH for side in box]), "bbox .*fractions"),
    "percentages": (
        both(
            no_masks,
            without("images", "width", "height"),
            lambda coco: [Image.new("L", (640, 480)).save(coco.image(n)) for n in range(1, 7)],
        ),
        "bbox .*percentages",
    ),
    "negative box": (first("annotations", bbox=[30, 30, -10, -10]), "annotation 1 .*bbox"),
    "NaN box": (first("annotations", bbox=[3, 3, float("nan"), 9]), "annotation 1 .*bbox"),
    "short box": (first("annotations", bbox=[3, 3, 9]), "annotation 1 .*bbox"),
    "flat box": (first("annotations", bbox=[3, 3, 9, 0]), "annotation 1 .*bbox of zero size"),
    "box outside": (first("annotations", bbox=[200, 3, 9, 9]), "annotation 1 .*bbox .*outside"),
    "odd iscrowd": (first("annotations", iscrowd="maybe"), "iscrowd 'maybe'"),
    "ignore flag": (first("annotations", ignore=1), "ignore 1"),
    "missing image": (lambda coco: coco.image(3).unlink(), "img3.png.* does not exist"),
    "empty file": (lambda coco: coco.image(3).write_bytes(b""), "img3.png.* not an image"),
    "cut JPEG": (cut_short("JPEG"), "img1.png.*truncated"),
    "cut PNG": (cut_short("PNG"), "img1.png.*truncated"),
    "resized image": (resaved(lambda image: image.reduce(2)), "img1.png.*96x64.*48x32"),
    "labels ignore EXIF": (turned(6), "img1.png.*EXIF"),
    "float pixels": (resaved(lambda image: image.convert("F"), format="TIFF"), "floating point"),
}

NO_USABLE_MASK = {
    "none at all": no_masks,
    "empty": first("annotations", segmentation=[]),
    "two points": first("annotations", segmentation=[[4, 4, 20, 20]]),
    "a line": first("annotations", segmentation=[[4, 4, 8, 8, 20, 20]]),
    "odd length": first("annotations", segmentation=[[4, 4, 20, 4, 20, 20, 4]]),
    "NaN": first("annotations", segmentation=[[4, 4, 20, 4, 20, float("nan")]]),
    "text": first("annotations", segmentation="mask1.png"),
    "in fractions": masks(lambda polygons: (np.array(polygons) / WIDTH).tolist()),
    "empty RLE": first("annotations", segmentation={"size": [64, 96], "counts": [64 * 96]}),
    "short RLE": first("annotations", segmentation={"size": [64, 96], "counts": "52203"}),
    "RLE of another size": first("annotations", segmentation={"size": [2, 2], "counts": [1, 3]}),
}


def training_samples(cfg):
    mapper = Mapper(cfg, is_train=True, instance_mask_format="bitmask")
    samples = []
    for record in DatasetCatalog.get(cfg.DATASETS.TRAIN[0]):
        sample = mapper(record)
        truth = sample["instances"]
        samples.append([sample["image"], truth.gt_boxes.tensor, truth.gt_classes])
        if cfg.MODEL.MASK_ON:
            samples[-1].append(truth.gt_masks.tensor)
    return samples


def assert_same_as_clean(mutate, tmp_path, masks_on=True, encoding="utf-8"):
    clean, form = CocoFile(tmp_path / "clean"), CocoFile(tmp_path / "form")
    mutate(form)
    pairs = ("INPUT.RANDOM_FLIP", "none", "MODEL.MASK_ON", masks_on)
    expected = training_samples(config_for(clean.save(), tmp_path, *pairs))
    cfg = config_for(form.save(encoding=encoding), tmp_path, *pairs)
    cfg = resolve(Request(cfg)).cfg
    assert MetadataCatalog.get("tests_train").thing_classes == CLASSES == cfg.MODEL.CLASS_NAMES
    for actual_sample, expected_sample in zip(training_samples(cfg), expected, strict=True):
        assert all(map(np.array_equal, actual_sample, expected_sample))

    ids = [record["image_id"] for record in DatasetCatalog.get("tests_val")]
    scores = perfect_scores(cfg, clean.annotations, ids)
    assert list(scores) == ["bbox", "segm"][: 1 + masks_on]
    assert all(task["AP"] == pytest.approx(100) == task["APs"] for task in scores.values())
    rows = json.loads((tmp_path / "inference/coco_instances_results.json").read_text())
    assert {row["image_id"] for row in rows} == {image["id"] for image in form.images}
    own = {one["name"].strip(): one["id"] for one in form.categories}
    assert [row["category_id"] for row in rows[:3]] == [own[name] for name in CLASSES]


@pytest.mark.parametrize("form", SAME)
def test_an_unambiguous_form_gives_the_clean_samples_and_scores(form, tmp_path, warnings_logged):
    assert_same_as_clean(SAME[form], tmp_path)
    assert warnings_logged("") == (form == "each label twice")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings(encoding, tmp_path):
    assert_same_as_clean(both(), tmp_path, encoding=encoding)


@pytest.mark.parametrize("form", REFUSED)
def test_a_broken_form_is_refused_with_its_file_record_and_cause(form, coco):
    mutate, message = REFUSED[form]
    mutate(coco)
    with pytest.raises(InputError, match=f"labels.json: .*{message}"):
        read_dataset(coco.save())


@pytest.mark.parametrize("form", NO_USABLE_MASK)
def test_unusable_masks_matter_only_with_masks_on(form, tmp_path):
    assert_same_as_clean(NO_USABLE_MASK[form], tmp_path, masks_on=False)
    file = tmp_path / "form/labels.json"
    with pytest.raises(InputError, match=r"annotation 1 \(img1.png\) has .*segmentation"):
        read_dataset(file, masks=True)
    with pytest.raises(InputError, match="segmentation"):
        resolve(Request(config_for(file, tmp_path)))


def test_one_report_holds_every_problem(coco):
    coco.image(3).unlink()
    coco.annotations[0]["category_id"] = 9
    coco.annotations[1]["bbox"] = [1, 2]
    coco.annotations[2]["segmentation"] = []
    with pytest.raises(InputError) as refusal:
        read_dataset(coco.save(), masks=True)
    for part in ("img3.png", "category_id 9", "bbox [1, 2]", "annotation 3 (img2.png) has no segm"):
        assert part in str(refusal.value)


def test_boxes_that_overhang_the_image_are_not_taken_for_another_convention(coco):
    no_masks(coco)
    coco.annotations[1]["bbox"] = [80, 40, 30, 30]
    assert read_dataset(coco.save()).photos[0].annotations[1].box == (80, 40, 30, 30)


def all_kites_are_crowds(coco):
    for one in coco.annotations:
        one["iscrowd"] = int(one["category_id"] == 3)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (turned(3), "img1.png.* EXIF orientation 3"),
        (all_kites_are_crowds, "'kite' has no trainable object.* iscrowd"),
        (
            lambda coco: [coco.add_object(1, 1, [n, 2, 4, 4]) for n in range(20)],
            "DETECTIONS_PER_IMAGE",
        ),
        (first("annotations", bbox=[80, 2, 9, 9]), "annotation 1 .* doesn't fit its bbox"),
    ],
)
def test_a_doubtful_form_runs_after_a_warning(mutate, message, coco, tmp_path, warnings_logged):
    mutate(coco)
    resolve(Request(config_for(coco.save(), tmp_path)))
    assert warnings_logged(message)


@pytest.mark.parametrize(("objects", "refused"), [(2000, False), (1999, True)])
def test_a_thousandth_of_the_objects_may_be_left_out(
    coco, tmp_path, objects, refused, warnings_logged
):
    last = coco.annotations[-1]
    for n in range(1, objects - 11):  # not copies, which would count once
        coco.annotations.append({**last, "bbox": [last["bbox"][0] + n / 1e4, *last["bbox"][1:]]})
    coco.annotations[0]["segmentation"] = [[4, 4, 9, 9]]
    coco.annotations[2]["bbox"] = [4, 4, 0, 9]
    cfg = config_for(coco.save(), tmp_path)
    if refused:
        with pytest.raises(InputError, match="annotation 3 "):
            resolve(Request(cfg))
        return
    resolve(Request(cfg))
    assert warnings_logged(r"(?s)Left out.*annotation 3 .*annotation 1 ")
    assert [len(sample[2]) for sample in training_samples(cfg)[:3]] == [1, 1, 2]
