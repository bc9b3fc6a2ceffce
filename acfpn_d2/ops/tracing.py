"""Telling export from execution."""

import torch


def exporting() -> bool:
    """Whether a graph is being recorded for another runtime: by ``torch.jit.trace`` or ``export``.

    Such a graph must hold standard operators only, and no Python loop or branch on a map's size.
    """
    is_exporting = getattr(torch.compiler, "is_exporting", None)  # since torch 2.7
    return torch.jit.is_tracing() or (is_exporting is not None and is_exporting())
