"""Telling export from execution."""

import torch


def exporting() -> bool:
    """Whether a graph is being recorded for another runtime: by ``torch.jit.trace`` or ``export``.

    Such a graph must hold standard operators only, and no Python loop or branch on a map's size.
    """
    # Not is_exporting(): it is missing before torch 2.7, and later true for torch.compile too.
    return recording() and not torch.compiler.is_dynamo_compiling()


def recording() -> bool:
    """Whether a graph is being exported or compiled, so that eager mode's shortcuts don't apply."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()
