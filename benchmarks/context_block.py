"""CEM + AM against the plain equations on the same weights: time and memory, side by side.

python -m benchmarks.context_block [--device cuda] [--autocast bfloat16] [--size 50 84]
"""

import argparse
from functools import partial

import torch
from tabulate import tabulate
from torch import nn

from acfpn_d2 import AttentionGuidedModule, ContextExtractionModule

from . import plain
from .measure import median_seconds, peak_bytes

C5_CHANNELS = 2048


class Block(nn.Module):
    def __init__(self, device, autocast):
        super().__init__()
        self.cem = ContextExtractionModule(C5_CHANNELS)
        self.am = AttentionGuidedModule(256, C5_CHANNELS)
        for path in self.cem.paths:  # offsets of about a cell, so that sampling is irregular
            nn.init.normal_(path.offset.weight, std=0.02)
        self.to(device)
        self.autocast = torch.autocast(device, autocast, enabled=autocast is not None)

    def ours(self, c5):
        with self.autocast:
            c5 = c5.contiguous(memory_format=torch.channels_last)  # as the backbone does
            return self.am(self.cem(c5), c5)

    def plain(self, c5):
        with self.autocast:
            return plain.am(self.am, plain.cem(self.cem, c5), c5)

    def forward_only(self, form, c5):
        with torch.no_grad():
            form(c5)

    def with_backward(self, form, c5):
        torch.autograd.grad(form(c5).float().square().mean(), [c5, *self.parameters()])


def kept_for_backward(block, form, c5):
    """Bytes of the distinct storages that autograd holds, the parameters' aside."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        form(c5)
    for parameter in block.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--autocast", choices=["bfloat16", "float16"])
    parser.add_argument("--size", type=int, nargs=2, default=(50, 84), metavar=("H", "W"))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-growth", action="store_true", help="skip the tenfold map")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    block = Block(args.device, args.autocast and getattr(torch, args.autocast))

    def c5_of(height, width):
        c5 = torch.randn(args.batch, C5_CHANNELS, height, width, device=args.device)
        return c5.relu().requires_grad_()

    c5, forms = c5_of(*args.size), (block.plain, block.ours)
    with torch.no_grad():
        expected, actual = (form(c5).float() for form in forms)
    print(
        f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, "
        f"{args.autocast or 'float32'}, C5 {tuple(c5.shape)}; the outputs differ by "
        f"{(actual - expected).norm() / expected.norm():.0e} of their norm"
    )

    steps = {"forward": block.forward_only, "forward and backward": block.with_backward}
    rows = []
    for name, step in steps.items():
        calls = [partial(step, form, c5) for form in forms]
        median_seconds(calls, args.device, 1)  # warms up
        slow, fast = median_seconds(calls, args.device, args.rounds)
        rows.append([f"{name}, ms", slow * 1e3, fast * 1e3, f"{slow / fast:.2f}x faster"])
    memory = {"kept for backward": [kept_for_backward(block, form, c5) for form in forms]}
    for name, step in steps.items():
        memory[f"peak, {name}"] = [
            peak_bytes(partial(step, form, c5), args.device) for form in forms
        ]
    for name, (more, less) in memory.items():
        rows.append([f"{name}, MB", more / 1e6, less / 1e6, f"{less / more:.2f} of plain"])
    print(tabulate(rows, ["", "plain", "ours", "ratio"], floatfmt=".0f"))

    if not args.no_growth:
        large = c5_of(2 * args.size[0], 5 * args.size[1])
        for name, step in steps.items():
            peak = peak_bytes(partial(step, block.ours, large), args.device)
            growth = peak / memory[f"peak, {name}"][1]
            print(f"At ten times the positions, our peak in {name} grows {growth:.1f}-fold")


if __name__ == "__main__":
    main()
