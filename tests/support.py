"""What several test files share: a small dataset, a small model and a perfect detector."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_util
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances, polygons_to_bitmask
from PIL import Image, ImageDraw

from acfpn_cli import train_main
from acfpn_d2 import Trainer, register_coco
from acfpn_d2.checkpoint.weights import checkpoint_content
from acfpn_d2.config import assign, default_config, flatten
from acfpn_d2.data import Classes
from acfpn_d2.modeling.detectors import head_key

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.yaml"
_NARROWING = re.compile(
    r"_CHANNELS|_DIM$|\.NORM|WIDTH_PER_GROUP|_TOPK_|PER_IMAGE|FREEZE_AT|PIXEL_STD|DEVICE|WEIGHTS$"
    r"|SCORE_THRESH_TEST|MIN_SIZE_T(RAIN|EST)$|SAMPLING|NUM_WORKERS|^SOLVER"
)
CUDAS_METHODS = "none,+channels_last,+sampled_table,+blocked_gate,+blocked_match"
WIDTH, HEIGHT = 96, 64
CLASSES = ["wedge", "block", "kite"]
_OUTLINES = [[0, 0, 1, 1, 0, 1], [0, 0, 1, 0, 1, 1, 0, 1], [0.5, 0, 1, 0.5, 0.5, 1, 0, 0.5]]


class CocoFile:
    """A clean set of grey images with two objects each. Tests change it, then ``save`` it."""

    def __init__(self, folder, count=6):
        self.folder = Path(folder)
        (self.folder / "images").mkdir(parents=True)
        self.categories = [{"id": i, "name": name} for i, name in enumerate(CLASSES, 1)]
        self.images, self.annotations = [], []
        rng = np.random.default_rng(0)
        for number in range(1, count + 1):
            picture = Image.fromarray(rng.integers(0, 90, (HEIGHT, WIDTH), dtype=np.uint8))
            for left in (4, 52):
                box = [
                    left + int(rng.integers(8)),
                    *rng.integers([4, 16, 16], [28, 32, 32]).tolist(),
                ]
                polygon = self.add_object(number, len(self.annotations) % 3, box)
                ImageDraw.Draw(picture).polygon(polygon, fill=220)
            picture.convert("RGB").save(self.image(number))
            self.images.append(
                {"id": number, "file_name": f"img{number}.png", "width": WIDTH, "height": HEIGHT}
            )

    def add_object(self, image_id, kind, box):
        polygon = (np.reshape(_OUTLINES[kind], (-1, 2)) * box[2:] + box[:2]).ravel().tolist()
        self.annotations.append(
            {
                "id": len(self.annotations) + 1,
                "image_id": image_id,
                "category_id": kind + 1,
                "bbox": box,
                "segmentation": [polygon],
                "area": int(rasterised([polygon]).sum()),
                "iscrowd": 0,
            }
        )
        return polygon

    def image(self, number):
        return self.folder / "images" / f"img{number}.png"

    def content(self):
        return {
            "images": self.images,
            "categories": self.categories,
            "annotations": self.annotations,
        }

    def save(self, name="labels.json", encoding="utf-8"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(self.content()), encoding=encoding)
        return path


def rasterised(polygons):
    return mask_util.decode(mask_util.merge(mask_util.frPyObjects(polygons, HEIGHT, WIDTH)))


def as_bitmask(masks, size, as_rle):
    """One object's ``gt_masks``, over its whole training sample."""
    if as_rle:
        return masks.whole().tensor[0]
    return torch.from_numpy(polygons_to_bitmask(masks.polygons[0], *size))


def tiny_config(*pairs, file=TINY):
    cfg = default_config()
    cfg.merge_from_file(str(file))
    cfg.merge_from_list(list(pairs))
    return cfg


def narrowed(file):
    """A config of any detector, with the widths and the sizes of the tests' small model."""
    cfg = tiny_config(file=ROOT / "configs" / file)
    assign(cfg, {key: v for key, v in flatten(tiny_config()).items() if _NARROWING.search(key)})
    cfg.MODEL.RESNETS.NUM_GROUPS = min(cfg.MODEL.RESNETS.NUM_GROUPS, 2)
    if cfg.MODEL.RESNETS.DEPTH < 50:
        cfg.MODEL.RESNETS.RES2_OUT_CHANNELS = 64
    if cfg.MODEL.TIMM.NAME:
        cfg.MODEL.TIMM.NAME = "test_convnext"
    cfg.MODEL.PRECISION = "float32"
    cfg.MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS = (16,)
    cfg.MODEL.RETINANET.SCORE_THRESH_TEST = 0.0
    return cfg


def checkpoint_of(name, folder, settings=None):
    """A narrowed, untrained detector, with scores that differ from box to box."""
    cfg = narrowed(f"{name}.yaml")
    classes = {head_key(cfg, "NUM_CLASSES"): 3, "MODEL.CLASS_NAMES": CLASSES, "DATASETS.TRAIN": ()}
    assign(cfg, {**classes, "OUTPUT_DIR": str(folder), **(settings or {})})
    model = randomise(build_model(cfg))
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d) and norm.weight.numel() >= 32:
                norm.running_var *= 4  # or the activations grow with each block
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and re.search(r"^head\.|rpn_head|cls_score|head\.predictor", name):
                weight.normal_(std=weight[0].numel() ** -0.5)
    path = Path(folder, "model_final.pth")
    torch.save(checkpoint_content(model, cfg, Classes(tuple(CLASSES))), path)
    return path


def config_for(coco_file, output_dir, *pairs, val=None):
    register_coco("tests_train", coco_file)
    register_coco("tests_val", val or coco_file)
    data = ["DATASETS.TRAIN", ("tests_train",), "DATASETS.TEST", ("tests_val",)]
    count = ["MODEL.ROI_HEADS.NUM_CLASSES", len(CLASSES)]
    return tiny_config(*data, *count, "OUTPUT_DIR", str(output_dir), *pairs)


def tiny_args(output_dir, data, *more, flags=()):
    config = [] if "--config-file" in flags else ["--config-file", TINY]
    head = [*config, "--train-data", data, "--val-data", data, *flags]
    return [str(word) for word in (*head, "OUTPUT_DIR", output_dir, *more)]


def start(args, **options):
    command = [sys.executable, ROOT / "train_net.py", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, start_new_session=True, **pipes, **options)


def refusal(capsys, args, main=train_main):
    """The message with which a command stops."""
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in args])
    message = capsys.readouterr().err
    assert stop.value.code == 1
    assert "Traceback" not in message
    return message


def load(path):
    return torch.load(path, weights_only=True)


def scores(folder):
    return json.loads((folder / "inference" / "scores.json").read_text())


def detections(folder):
    return json.loads((folder / "inference" / "coco_instances_results.json").read_text())


def perfect_scores(cfg, annotations, image_ids):
    """What the evaluator gives a model that finds exactly ``annotations``, a clean CocoFile's."""
    evaluator = Trainer.build_evaluator(cfg, cfg.DATASETS.TEST[0])
    evaluator.reset()
    for number, image_id in enumerate(image_ids, 1):
        found = [one for one in annotations if one["image_id"] == number]
        boxes = torch.tensor([one["bbox"] for one in found], dtype=torch.float32).view(-1, 4)
        masks = np.array([rasterised(one["segmentation"]) for one in found], dtype=bool)
        instances = Instances(
            (HEIGHT, WIDTH),
            pred_boxes=Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1)),
            pred_classes=torch.tensor([one["category_id"] - 1 for one in found], dtype=torch.long),
            pred_masks=torch.from_numpy(masks),
            scores=torch.full((len(found),), 0.9),
        )
        evaluator.process([{"image_id": image_id}], [{"instances": instances}])
    return evaluator.evaluate()


def assert_same_values_and_gradients(actual, expected, inputs, **tolerance):
    tolerance = tolerance or {"rtol": 1e-9, "atol": 1e-9}
    torch.testing.assert_close(actual, expected, **tolerance)
    probe = torch.randn_like(expected)
    gradients = [torch.autograd.grad(out, inputs, probe) for out in (actual, expected)]
    torch.testing.assert_close(*gradients, **tolerance)


def randomise(module):
    """Non-zero offsets, values and biases, and gates away from one half."""
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
        elif any(part in name for part in ("offset", "query", "key")):
            parameter.data.normal_(
                std=(3 if "offset" in name else 0.5) * parameter[0].numel() ** -0.5
            )
        elif name.endswith("value.weight"):
            own = torch.Generator().manual_seed(0)
            parameter.data.normal_(std=len(parameter) ** -0.5, generator=own)
    return module
