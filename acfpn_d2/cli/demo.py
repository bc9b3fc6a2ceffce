"""Train a small AC-FPN Mask R-CNN on generated shapes, score it, and draw its detections."""

import argparse
from itertools import count
from pathlib import Path

from detectron2.engine import DefaultPredictor

from ..config import CONFIG_DIR, default_config
from ..data import read_image
from ..data.shapes import write_shapes
from ..engine.job import Job, run_job
from ..engine.run_folder import FINAL, RunFolder
from ..paths import is_free

_TRAIN_IMAGES, _VAL_IMAGES, _PICTURES = 600, 50, 6
_SHOWN_SCORE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", default="output/demo", metavar="DIR", help="a number is added if it is in use")
    add("opts", nargs="*", metavar="KEY VALUE", help="settings, such as SOLVER.MAX_ITER 100")


def run(args: argparse.Namespace) -> None:
    folder = _unused(Path(args.output).absolute())
    RunFolder(str(folder)).create()
    print(f"Generating {_TRAIN_IMAGES} training and {_VAL_IMAGES} held-out images in {folder}")
    data = {
        "DATASETS.TRAIN": (str(write_shapes(folder / "data", "train", _TRAIN_IMAGES, seed=0)),),
        "DATASETS.TEST": (str(write_shapes(folder / "data", "val", _VAL_IMAGES, seed=1)),),
        "OUTPUT_DIR": str(folder),
    }
    results = run_job(Job(str(CONFIG_DIR / "demo.yaml"), args.opts, data))
    _draw(folder, sorted((folder / "data" / "val").iterdir())[:_PICTURES])
    box, mask = results["bbox"], results["segm"]
    print(
        f"Held-out box AP {box['AP']:.1f} (AP50 {box['AP50']:.1f}), "
        f"mask AP {mask['AP']:.1f} (AP50 {mask['AP50']:.1f})\n"
        f"Pictures: {folder / 'pictures'}"
    )


def _unused(folder: Path) -> Path:
    names = (folder.with_name(f"{folder.name}-{n}") if n > 1 else folder for n in count(1))
    return next(filter(is_free, names))


def _draw(folder: Path, images: list[Path]) -> None:
    from ..data.drawing import draw_detections  # matplotlib is slow to import

    cfg = default_config()
    cfg.merge_from_file(str(folder / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(RunFolder(str(folder)).checkpoint(FINAL))
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = _SHOWN_SCORE
    predictor = DefaultPredictor(cfg)
    (folder / "pictures").mkdir()
    for image in images:
        instances = predictor(read_image(str(image)))["instances"]
        draw_detections(
            str(image), instances, cfg.MODEL.CLASS_NAMES, folder / "pictures" / image.name
        )
