"""Write a checkpoint's detector as an ONNX file, and check it against torch."""

import argparse

from .options import add_model_arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--output", required=True, metavar="FILE", help="such as model.onnx")
    add("--image", metavar="FILE", help="a photo for the check (default: a generated one)")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2.export import export_onnx
    from acfpn_d2.logs import console_log

    with console_log():
        export_onnx(args.checkpoint, args.output, image=args.image, **model_options(args))
    print(f"onnxruntime agrees with torch. The model is {args.output}")
