"""Follow the gates through a training run.

python -m benchmarks.gates [--random-value] FLAGS AND PAIRS FOR train_net.py

Prints each gate's mean, and its deviation within an image, over every 100 steps.
--random-value starts AM's value layer as the pyramid's layers start, in place of at zero.
"""

import sys
from collections import defaultdict

import torch
from fvcore.nn.weight_init import c2_xavier_fill

from acfpn_cli import train_main
from acfpn_d2.modeling.am import AttentionGate, AttentionGuidedModule

PERIOD = 100


def main(argv):
    seen = defaultdict(list)

    def note(module, _, gate):
        if isinstance(module, AttentionGate) and module.training:
            (rows := seen[module]).append([gate.mean().item(), gate.std((2, 3)).mean().item()])
            if len(rows) % PERIOD == 0:
                name = ["CxAM", "CnAM"][list(seen).index(module)]
                mean, deviation = torch.tensor(rows[-PERIOD:]).mean(dim=0)
                print(f"{name} up to step {len(rows)}: {mean:.2f}, {deviation:.2f}", flush=True)

    def start(module, _):
        if isinstance(module, AttentionGuidedModule) and not seen:
            c2_xavier_fill(module.value)

    with torch.nn.modules.module.register_module_forward_hook(note):
        if argv[:1] == ["--random-value"]:
            with torch.nn.modules.module.register_module_forward_pre_hook(start):
                train_main(argv[1:])
        else:
            train_main(argv)


if __name__ == "__main__":
    main(sys.argv[1:])
