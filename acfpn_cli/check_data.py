"""Check labels and their images, and summarise them."""

import argparse
from pathlib import Path

_SAMPLES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a file or a folder, in any format")
    add("--images", metavar="DIR", help="the images' folder, if not in a usual place")
    add("--masks", action="store_true", help="objects need masks, as for Mask R-CNN")
    add("--quick", action="store_true", help="read the images' headers, and don't decode them all")
    add("--draw", type=Path, metavar="DIR", help="draw the labels of some images into a new folder")
    add("--samples", type=int, metavar="N", help=f"how many to draw (default: {_SAMPLES})")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2 import InputError, get_config
    from acfpn_d2.data import read_dataset, summary
    from acfpn_d2.data.drawing import draw_samples
    from acfpn_d2.data.sources import splits_of
    from acfpn_d2.paths import make_folder, require_free

    if args.draw:
        require_free(args.draw, "--draw")
    elif args.samples is not None:
        raise InputError("--samples needs --draw DIR.")
    dataset = read_dataset(args.data, args.images, masks=args.masks, decode=not args.quick)
    print(f"{summary.headline(dataset)}\n\n{summary.class_table(dataset)}\n")
    source = dataset.source.name
    if splits := splits_of(args.data):
        print(f"These are its splits together: {', '.join(splits)}.")
    if dataset.bad_keypoints:
        print(f"Warning: its keypoints can't be used:\n{dataset.bad_keypoints.render(source)}")
    if left_out := dataset.left_out(args.masks):
        print(f"Warning: left out of training:\n{left_out.render(source, shown=None)}")
    doubts = [dataset.warnings, summary.look_alike_classes(dataset.classes)]
    if dataset.object_count:
        doubts.append(summary.untrainable_classes(dataset, args.masks))
    for findings in filter(None, doubts):
        print(f"Warning: {findings.render(source)}")
    if args.draw:
        make_folder(args.draw, "--draw")
        draw_samples(dataset, args.draw, _SAMPLES if args.samples is None else args.samples)
        print(f"The pictures are in {args.draw}")
    if dataset.object_count:
        summary.require_objects(dataset, args.masks)
        sizes = get_config("base_fpn").INPUT
        short = max(sizes.MIN_SIZE_TRAIN)
        if fault := summary.invisible_objects(dataset, short, sizes.MAX_SIZE_TRAIN, 0):
            print(f"Warning: {fault} With no config, training turns tiles on by itself.")
    use = "training and evaluation" if dataset.object_count else "prediction; it has no labels"
    use += ", but only without its keypoints" if dataset.bad_keypoints else ""
    print(f"{source} is ready for {use}.")
