"""Detect objects in images and videos, and write pictures, results, labels and counts."""

import argparse
from pathlib import Path

from .options import add_model_arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="an image, a video, or a folder of them")
    add("--output", required=True, metavar="DIR", help="a new folder, or that of a stopped job")
    add("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
    add("--attention", action="store_true", help="draw the context's responses and the gates")
    add("--compare", metavar="CHECKPOINT", help="draw this model's detections alongside")
    add("--no-pictures", action="store_true", help="write the result files alone")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2 import InputError, Predictor
    from acfpn_d2.inference.handover import COUNTS, LABELS
    from acfpn_d2.inference.job import PredictionJob
    from acfpn_d2.inference.media import find_sources
    from acfpn_d2.inference.results import RESULTS, require_free_or_unfinished
    from acfpn_d2.logs import console_log
    from acfpn_d2.paths import make_folder

    if args.no_pictures and (args.attention or args.compare):
        raise InputError("--attention and --compare only draw. Leave out --no-pictures.")
    output = Path(args.output).expanduser()
    require_free_or_unfinished(output)
    problems: list[str] = []
    sources = find_sources(args.inputs, problems, without=output)
    with console_log():
        options = {**model_options(args), "device": args.device}
        predictor = Predictor.from_checkpoint(args.checkpoint, **options)
        models = [(args.checkpoint, predictor)]
        if args.compare:  # --config-file describes the first checkpoint
            rival = Predictor.from_checkpoint(args.compare, **{**options, "config": ""})
            models.append((args.compare, rival))
        if args.attention:
            predictor.require_context()
        if predictor.class_ids is None:
            print("Warning: the checkpoint has no class ids, so category_id counts from 1.")
        make_folder(output, "--output")
        job = PredictionJob(models, output, args.attention, not args.no_pictures, problems)
        asked = [args.inputs, args.attention, args.no_pictures]
        results = job.run(sources, [asked, [model.fingerprint() for _, model in models]])
    counts = f"Images: {results.images:,}. Detections: {results.detections:,}."
    others = [name for name in (LABELS, COUNTS) if (output / name).exists()]
    print(f"Wrote {output / RESULTS}, with {' and '.join(others)}. {counts}")
    if results.frames:
        print(f"{LABELS} can name only image files, so it lacks the frames and pages.")
    if problems:
        raise InputError("\n  ".join([f"{len(problems)} skipped or incomplete:", *problems]))
