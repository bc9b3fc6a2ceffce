"""Write labels of any format as one COCO JSON file."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="a file or a folder; DATA#val is one of its splits")
    add("--output", required=True, metavar="JSON", help="a new file")
    add("--images", metavar="DIR", help="the images' folder, if not in a usual place")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2 import InputError
    from acfpn_d2.data import read_dataset, summary
    from acfpn_d2.data.conversion import write_coco
    from acfpn_d2.data.joining import joined
    from acfpn_d2.data.sources import splits_of, with_split
    from acfpn_d2.paths import absolute

    output = absolute(args.output)
    if output.suffix.lower() != ".json" or output.exists():
        raise InputError(f"--output is {output}, but must be a new file that ends in .json.")
    datasets = [read_dataset(data, args.images) for data in args.data]
    for data, dataset in zip(args.data, datasets, strict=True):
        for findings in filter(None, (dataset.warnings, dataset.sizeless)):
            print(f"Warning: {findings.render(dataset.source.name)}")
        if splits := splits_of(data):
            one = with_split(data, splits[0])
            print(f"These splits are joined: {', '.join(splits)}. For one of them, give {one}")
    whole = joined(output, datasets)
    write_coco(whole, output)
    print(summary.headline(whole))
