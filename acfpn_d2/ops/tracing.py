"""Telling export from execution."""

import torch


def exporting() -> bool:
    """Whether a graph is being recorded for another runtime: by ``torch.jit.trace`` or ``export``.

    Such a graph must hold standard operators only, and no Python loop or branch on a map's size.
    """
    if torch.compiler.is_dynamo_compiling():  # there, is_exporting() is True for torch.compile too
        return False
    is_exporting = getattr(torch.compiler, "is_exporting", None)  # since torch 2.7
    return torch.jit.is_tracing() or (is_exporting is not None and is_exporting())


def recording() -> bool:
    """Whether a graph is being exported or compiled, so that eager mode's shortcuts don't apply."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()
