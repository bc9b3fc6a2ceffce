"""The CUDA tests, a short training in fp32 and under AMP, and the benchmark with each switch.

python -m scripts.gpu_check [--data COCO_JSON]

It needs no download. Every step runs, whatever became of the earlier ones.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

from acfpn_d2.data.shapes import write_shapes

ROOT = Path(__file__).parent.parent
LEARNED = 85  # mask AP50; the demo reaches 98 on a CPU


def passes(*args):
    return subprocess.run([sys.executable, "-m", *map(str, args)], cwd=ROOT).returncode == 0


def learns(folder, *pairs):
    if not passes("acfpn_d2", "demo", "--output", folder, *pairs):
        return False
    scores = json.loads((folder / "inference/scores.json").read_text())
    return (scores["segm"]["AP50"] or 0) > LEARNED


def steps(args, scratch):
    on_gpu = args.device == "cuda"
    device = ["MODEL.DEVICE", args.device]
    amp = ["SOLVER.AMP.ENABLED", True] if on_gpu else ["MODEL.PRECISION", "bfloat16"]
    data = args.data.absolute() if args.data else write_shapes(scratch, "photos", 2, seed=0)
    benchmark = ["benchmarks.detector", data, "--device", args.device, "--weights", ""]
    benchmark += ["--sizes", "800x1333", "--rounds", 5] if on_gpu else ["--sizes", "128x192"]
    half = "float16" if on_gpu and not torch.cuda.is_bf16_supported(False) else "bfloat16"
    return {
        "CUDA tests": lambda: passes("pytest", "-m", "cuda and not slow"),
        "training, fp32": lambda: learns(scratch / "fp32", *device),
        "training, AMP": lambda: learns(scratch / "amp", *device, *amp),
        "benchmark, fp32": lambda: passes(*benchmark, "--switches"),
        f"benchmark, {half}": lambda: passes(*benchmark, "--autocast", half, "--switches"),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="photos with masks (default: generated shapes)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU, so there is nothing to check.")

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, step in steps(args, Path(scratch)).items():
            print(f"\n== {name}", flush=True)
            start = time.monotonic()
            rows.append([name, "passed" if step() else "FAILED", round(time.monotonic() - start)])
    print(f"\n{tabulate(rows, ['', args.device, 'seconds'])}")
    return int(any(outcome != "passed" for _, outcome, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
