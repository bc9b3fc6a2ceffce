"""Exported Mask R-CNNs beside torch, and beside stock detectron2's R50-FPN.

python -m benchmarks.deploy PHOTO [--size 800x1333] [--runtimes xml onnx] [--float32]

Each goes from an array to 20 pasted masks, on ImageNet weights and with its config's proposals.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tabulate import tabulate

from acfpn_d2 import Predictor
from acfpn_d2.checkpoint.weights import checkpoint_content
from acfpn_d2.data import Classes
from acfpn_d2.data.images import as_photo
from acfpn_d2.export import export_onnx

from .measure import median_seconds
from .small_model import DETECTIONS, predictor
from .stock import WEIGHTS

RUNTIMES = {"xml": "OpenVINO", "onnx": "onnxruntime"}
STOCK = "baselines/mask_rcnn_fpn_R50"
MODELS = {
    "AC-FPN": ("mask_rcnn_acfpn_R50", {"MODEL.WEIGHTS": WEIGHTS}),
    "FPN": (STOCK, {"MODEL.WEIGHTS": WEIGHTS, "MODEL.META_ARCHITECTURE": "ACFPNRCNN"}),
    "small": ("finetune/mask_rcnn_small", {}),
}


def save_checkpoint(name, size, folder):
    config, settings = MODELS[name]
    built = predictor(config, size, {**settings, "MODEL.CLASS_NAMES": ["object"]})
    for key, weight in built.model.named_parameters():
        # Offsets of about a cell, so that sampling is irregular. Scores that differ, as ties would
        # fail the export's check.
        if key.endswith(("offset.weight", "objectness_logits.weight")):
            torch.nn.init.normal_(weight, std=0.02)
    content = checkpoint_content(built.model, built.cfg, Classes(("object",)))
    torch.save(content, file := folder / f"{name}.pth")
    return file


def predictors(name, args, size, folder):
    """The torch path, then the exported files, by title."""
    files = {"torch": (checkpoint := save_checkpoint(name, size, folder))}
    for suffix in args.runtimes:
        kinds = {"float32": {}} if args.float32 else {}
        # Untrained heads have no accuracy to keep.
        kinds["int8"] = {"int8": folder / "photos", "max_ap_loss": np.inf}
        for kind, options in kinds.items():
            file = folder / f"{name}_{kind}.{suffix}"
            files[f"{RUNTIMES[suffix]}, {kind}"] = export_onnx(checkpoint, file, **options)[0]
    return {title: Predictor.from_checkpoint(file, device="cpu") for title, file in files.items()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("photo", help="it is stretched to the size")
    add("--size", default="800x1333", metavar="HxW")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    add("--float32", action="store_true", help="also export in float32")
    add("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    height, width = map(int, args.size.split("x"))
    photo = as_photo(args.photo).resize((width, height), Image.Resampling.BICUBIC)
    image, size = np.array(photo)[..., ::-1].copy(), min(height, width)

    torch.manual_seed(0)
    stock = predictor(STOCK, size, {"MODEL.WEIGHTS": WEIGHTS})
    models = {("stock FPN", "torch"): lambda image: stock(image)["instances"]}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "photos").mkdir()
        photo.save(Path(scratch, "photos/photo.png"))
        for name in args.models:
            own = predictors(name, args, size, Path(scratch))
            models |= {(name, title): model for title, model in own.items()}
        calls = [partial(model, image) for model in models.values()]
        assert all(call().pred_masks.shape == (DETECTIONS, height, width) for call in calls)
        times = dict(zip(models, median_seconds(calls, "cpu", args.rounds), strict=True))
    rows = [
        [name, title, time, times["stock FPN", "torch"] / time, times[name, "torch"] / time]
        for (name, title), time in times.items()
    ]
    headers = [args.size, "", "seconds", "over stock FPN", "over its torch path"]
    print(tabulate(rows, headers, floatfmt=("", "", ".3f", ".2f", ".2f")))


if __name__ == "__main__":
    main()
