"""Write a checkpoint's detector for onnxruntime, OpenVINO or TensorRT, or to share."""

import argparse

from .options import add_model_arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    kinds = "model.onnx, model.xml (OpenVINO), or model.pth (a checkpoint to share)"
    add("--output", required=True, metavar="FILE", help=kinds)
    add("--int8", metavar="DATA", help="8 bits, calibrated and checked on a dataset or a folder")
    add("--max-ap-loss", type=float, metavar="AP", help="what --int8 may lose (default: 1)")
    add("--tensorrt", action="store_true", help="take the resized image, in TensorRT's operators")
    add("--image", metavar="FILE", help="a photo for the check (default: a generated one)")


def run(args: argparse.Namespace) -> None:
    from acfpn_d2 import InputError
    from acfpn_d2.export import export_onnx, share_checkpoint
    from acfpn_d2.logs import console_log

    own = {name: vars(args)[name] for name in ("image", "int8", "max_ap_loss", "tensorrt")}
    with console_log():
        if not args.output.lower().endswith(".pth"):
            files = export_onnx(args.checkpoint, args.output, **own, **model_options(args))
        elif given := [name for name, x in own.items() if x is not None and x is not False]:
            raise InputError(f"--{given[0].replace('_', '-')} has no effect on a .pth file.")
        else:
            files = share_checkpoint(args.checkpoint, args.output, **model_options(args))
    print(f"Wrote {' and '.join(map(str, files))}")
