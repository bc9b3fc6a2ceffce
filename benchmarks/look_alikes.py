"""Is there a task that needs the gates? Class each tile by whether it has look-alikes.

python -m benchmarks.look_alikes [--steps N] [--seed N]

A strip has 16 tiles of random patterns: two patterns stand four times, and eight once. Equal tiles
are never neighbours. The network under the pyramid sees each 16-pixel cell alone, and the head a
tile and its neighbours' edges, so only the context branch can compare tiles.
"""

import argparse

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import nn

from acfpn_d2 import ACFPN, AttentionGuidedModule, ContextExtractionModule
from acfpn_d2.modeling.pyramid import Pyramid

PATTERNS = torch.tensor([0] * 4 + [1] * 4 + list(range(2, 10)))
CELL, GRAIN, C5, WIDTH = 16, 4, 128, 64
BATCH, RATE, WARM_UP, TEST_STRIPS = 4, 2e-3, 30, 200


class Cells(Backbone):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, C5, CELL, CELL), nn.GELU(), nn.Conv2d(C5, C5, 1))

    def output_shape(self):
        return {"c5": ShapeSpec(channels=C5, stride=CELL)}

    def forward(self, images):
        return {"c5": F.layer_norm(self.layers(images).movedim(1, 3), [C5]).movedim(3, 1)}


def cem(**options):
    return ContextExtractionModule(C5, WIDTH, mid_channels=64, path_channels=32, **options)


def acfpn(context, gates, affinity="product"):
    widths = {"cxam_channels": 32, "cnam_channels": 64}
    am = AttentionGuidedModule(WIDTH, C5, cxam=gates, cnam=gates, affinity=affinity, **widths)
    return ACFPN(Cells(), out_channels=WIDTH, cem=context, am=am)


def no_cem():
    return nn.Conv2d(C5, WIDTH, 1)


MODELS = {
    "FPN": lambda: Pyramid(Cells(), out_channels=WIDTH),
    "AC-FPN": lambda: acfpn(cem(), True),
    "AC-FPN, cosine": lambda: acfpn(cem(), True, "cosine"),
    "CEM alone": lambda: acfpn(cem(), False),
    "CEM alone, at rate 1, with no global branch": lambda: acfpn(
        cem(dilations=[1], global_context=False), False
    ),
    "the gates alone": lambda: acfpn(no_cem(), True),
    "the gates alone, cosine": lambda: acfpn(no_cem(), True, "cosine"),
}


def strip(generator):
    """(3, 32, 512), and for each tile whether it has look-alikes."""
    while True:
        order = PATTERNS[torch.randperm(len(PATTERNS), generator=generator)]
        if (order[1:] != order[:-1]).all():
            break
    patterns = torch.randn(10, 3, GRAIN, GRAIN, generator=generator).sign()
    tiles = F.interpolate(patterns, CELL).repeat(1, 1, 2, 2)[order]
    return torch.cat(list(tiles), dim=2), (order < 2).long()


def predictions(model, generator, count):
    images, labels = map(torch.stack, zip(*(strip(generator) for _ in range(count)), strict=True))
    pyramid, head = model
    return head(pyramid(images)["p4"])[:, :, 0], labels


def accuracy(build, steps, seed):
    torch.manual_seed(seed)
    head = nn.Sequential(nn.Conv2d(WIDTH, 128, 2, 2), nn.ReLU(), nn.Conv2d(128, 2, 1))
    model, generator = nn.ModuleList([build(), head]), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = RATE * min(
            (step + 1) / WARM_UP, 2 * (1 - step / steps), 1
        )
        optimizer.zero_grad()
        F.cross_entropy(*predictions(model, generator, BATCH)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
    with torch.no_grad():
        scores, labels = predictions(model.eval(), generator.manual_seed(10**6), TEST_STRIPS)
    return (scores.argmax(dim=1) == labels).float().mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    for name, build in MODELS.items():
        print(f"{name}: {accuracy(build, args.steps, args.seed):.1%}", flush=True)


if __name__ == "__main__":
    main()
