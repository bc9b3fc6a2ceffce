"""Check a COCO file and its images, and summarise them."""

import argparse
from pathlib import Path

from ..data import Dataset, read_coco
from ..data.summary import class_table, crowded_images, headline, untrainable_classes
from ..errors import InputError
from ..paths import is_free

_DEFAULT_DETECTIONS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("json_file", metavar="JSON")
    add("--images", metavar="DIR", help="the images' folder, if not in a usual place")
    add("--masks", action="store_true", help="objects need masks, as for Mask R-CNN")
    add("--quick", action="store_true", help="read the images' headers, and don't decode them all")
    add("--draw", type=Path, metavar="DIR", help="draw the labels of some images into a new folder")
    add("--samples", type=int, default=12, metavar="N", help="how many to draw (default: 12)")


def run(args: argparse.Namespace) -> None:
    if args.draw and not is_free(args.draw):
        raise InputError(f"--draw {args.draw} is in use. Give a new or empty folder.")
    dataset = read_coco(args.json_file, args.images, masks=args.masks, decode=not args.quick)
    print(f"{headline(dataset)}\n\n{class_table(dataset)}\n")
    source = dataset.json_file.name
    if left_out := dataset.left_out(args.masks):
        print(f"Warning: left out of training:\n{left_out.render(source, shown=None)}")
    doubts = [dataset.warnings, crowded_images(dataset, _DEFAULT_DETECTIONS)]
    if dataset.object_count:
        doubts.append(untrainable_classes(dataset, args.masks))
    for findings in filter(None, doubts):
        print(f"Warning: {findings.render(source)}")
    if args.draw:
        _draw(dataset, args.draw, args.samples)
    use = "training and evaluation" if dataset.object_count else "prediction; it has no labels"
    print(f"{source} is ready for {use}.")


def _draw(dataset: Dataset, folder: Path, count: int) -> None:
    from ..data.drawing import draw_labels  # matplotlib is slow to import

    folder.mkdir(parents=True, exist_ok=True)
    photos = dataset.samples(count)
    for number, photo in enumerate(photos, 1):
        path = folder / f"{number:02}_{Path(photo.path).stem}.jpg"
        draw_labels(photo.record(), dataset.class_names, path)
    print(f"The pictures are in {folder}")
