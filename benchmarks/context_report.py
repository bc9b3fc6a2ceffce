"""What a trained context branch does: its gates, its offsets, and its size beside the lateral.

python -m benchmarks.context_report VALIDATION_DATA CHECKPOINT...

It also scores each model as it is, and with each gate replaced by its mean over the photo.
"""

import argparse
import tempfile
from collections import defaultdict

import torch
import torch.nn.functional as F
from detectron2.data import DatasetCatalog
from tabulate import tabulate

from acfpn_d2 import Predictor, Trainer, register_dataset
from acfpn_d2.config import assign
from acfpn_d2.data.images import as_photo
from acfpn_d2.modeling.am import AttentionGate


def share_outside(offset, dilation):
    """Of the samples of a path's offsets (1, 18, H, W), those that read nothing of the map."""
    height, width = offset.shape[2:]
    taps = torch.cartesian_prod(*[torch.arange(-1, 2) * dilation] * 2).view(9, 2, 1, 1)
    cells = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"))
    points = cells + taps + offset.view(9, 2, height, width)
    inside = (points > -1) & (points < torch.tensor([height, width]).view(2, 1, 1))
    return 1 - inside.all(dim=1).float().mean()


@torch.no_grad()
def measure(predictor, path):
    backbone, facts, offsets = predictor.require_context(), {}, []
    images = predictor.model.preprocess_image([predictor.prepare(as_photo(path))]).tensor
    c5 = backbone.bottom_up(images)[backbone.in_features[-1]]
    hooks = [
        path.reduce.register_forward_hook(
            lambda _, __, x, path=path: offsets.append((path.offset(F.relu(x)), path.dilation))
        )
        for path in backbone.cem.paths
        if path.offset is not None
    ]
    context = backbone.cem(c5)
    for hook in hooks:
        hook.remove()
    for name, gate in backbone.am.gates(context, c5).items():
        facts[f"{name} gate, mean"], facts[f"{name} gate, deviation"] = gate.mean(), gate.std()
    if offsets:
        facts["offsets, cells"] = torch.stack([x.abs().mean() for x, _ in offsets]).mean()
        facts["samples off the map"] = sum(share_outside(*one) for one in offsets) / len(offsets)
        still = sum(share_outside(0 * x, rate) for x, rate in offsets) / len(offsets)
        facts["the same without offsets"] = still
    lateral = getattr(backbone, f"fpn_lateral{backbone.levels[-1]}")(c5)
    branch = backbone.am(context, c5) * backbone.context_gain
    return {**facts, "branch over lateral, by norm": branch.norm() / lateral.norm()}


def box_ap(predictor, flatten):
    gates = [part for part in predictor.model.modules() if isinstance(part, AttentionGate)]
    for gate in gates if flatten else ():
        gate.register_forward_hook(lambda _, __, values: values.mean(dim=(2, 3), keepdim=True))
    with tempfile.TemporaryDirectory() as scratch:
        assign(predictor.cfg, {"DATASETS.TEST": ["report"], "OUTPUT_DIR": scratch})
        return Trainer.test(predictor.cfg, predictor.model)["bbox"]["AP"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--images", type=int, default=24, help="for all but the scores")
    parser.add_argument("--precision", default="float32", help="for the scores")
    args = parser.parse_args(argv)
    register_dataset("report", args.data)
    paths, means = [one["file_name"] for one in DatasetCatalog.get("report")], defaultdict(list)
    settings = {"MODEL.PRECISION": args.precision}
    for checkpoint in args.checkpoints:
        predictor = Predictor.from_checkpoint(checkpoint, device="cpu")
        facts = [measure(predictor, path) for path in paths[: args.images]]
        for name in facts[0]:
            means[name].append(sum(one[name].item() for one in facts) / len(facts))
        predictor = Predictor.from_checkpoint(checkpoint, settings=settings)
        means["box AP"].append(box_ap(predictor, flatten=False))
        means["box AP with flat gates"].append(box_ap(predictor, flatten=True))
    print(tabulate([[name, *values] for name, values in means.items()], floatfmt=".3f"))


if __name__ == "__main__":
    main()
