"""Train FPN and AC-FPN on the same recipe and seeds, and report the mean and spread of their AP.

python -m benchmarks.compare --output DIR [options] -- FLAGS AND PAIRS FOR train_net.py

Run the same command again to go on after a stop. `{seed}` in a pair stands for the run's seed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabulate import tabulate

ROOT = Path(__file__).parent.parent
METRICS = [("bbox", name) for name in ("AP", "AP50", "APs", "APm", "APl")] + [("segm", "AP")]


def train(config, seed, args):
    """One run's scores. train_net.py refuses to resume a run under other settings."""
    folder = args.output.absolute() / f"{config.stem}-{seed}"
    recipe = [word.replace("{seed}", str(seed)) for word in args.recipe]
    note = folder / "recipe.json"
    if note.exists() and json.loads(note.read_text()) != recipe:
        raise SystemExit(f"{folder} was trained on another recipe. Give another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    note.write_text(json.dumps(recipe))

    if final_scores(folder) is None:
        print(f"Training {folder}", flush=True)
        command = [sys.executable, ROOT / "train_net.py", "--resume", "--config-file", config]
        command += [*recipe, "SEED", str(seed), "OUTPUT_DIR", folder]
        threads = {"OMP_NUM_THREADS": str(max(os.cpu_count() // args.jobs, 1))}
        run = subprocess.run(command, env={**threads, **os.environ}, stdout=subprocess.DEVNULL)
        if run.returncode or final_scores(folder) is None:
            raise SystemExit(f"{folder} has no scores. It needs --val-data; see its log.txt.")
    return final_scores(folder)


def final_scores(folder):
    file = folder / "inference" / "scores.json"
    scores = json.loads(file.read_text()) if file.exists() else {}
    weights = scores.get("scored", {}).get("weights", "")
    return scores if Path(weights).name == "model_final.pth" else None


def summary(values):
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread} ({', '.join(f'{v:.1f}' for v in values)})"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--detector", default="mask_rcnn", help="such as faster_rcnn or panet")
    parser.add_argument("--configs", type=Path, nargs="+", help="in place of the detector's two")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("recipe", nargs="+")
    args = parser.parse_args(argv)
    configs = args.configs or [
        ROOT / f"configs/baselines/{args.detector}_fpn_R50.yaml",
        ROOT / f"configs/{args.detector}_acfpn_R50.yaml",
    ]
    if len({config.stem for config in configs}) < len(configs):
        parser.error("the configs need different file names, which name their runs")

    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [(config, seed) for config in configs for seed in range(args.seeds)]
        scores = dict(zip(runs, pool.map(lambda run: train(*run, args), runs), strict=True))
    metrics = [
        one
        for one in METRICS
        if all(run.get(one[0], {}).get(one[1]) is not None for run in scores.values())
    ]
    rows = [
        [config.stem]
        + [summary([scores[config, seed][a][b] for seed in range(args.seeds)]) for a, b in metrics]
        for config in configs
    ]
    print("Mean ± standard deviation (each seed)")
    print(tabulate(rows, ["", *map(" ".join, metrics)], disable_numparse=True))


if __name__ == "__main__":
    main()
