"""The attention gate, in memory linear in the number of positions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

POOLINGS = ("avg", "max")

# Affinities held at once. A CPU wants them in its cache; a GPU wants few launches.
_CPU_BLOCK = 2**21
_GPU_BLOCK = 2**24
_MIN_KEYS_PER_BLOCK = 32


def attention_gate(query: Tensor, key: Tensor, pooling: str = "avg") -> Tensor:
    """``gate[j] = pool over i of sigmoid(query[:, i] . key[:, j])``, without the N x N matrix.

    Args:
        query, key: (B, C, H, W).
        pooling: "avg" or "max".

    Returns:
        (B, 1, H, W), in the inputs' dtype or fp32, whichever is wider.
    """
    if pooling not in POOLINGS:
        raise ValueError(f"pooling is {pooling!r}, not one of {POOLINGS}")
    batch, _, height, width = key.shape
    queries, keys = (x.flatten(2).transpose(1, 2).contiguous() for x in (query, key))
    pool = _MeanSigmoid.apply if pooling == "avg" else _max_sigmoid
    # The inputs' dtype decides, so that the backward pass recomputes the very same blocks.
    with torch.autocast(key.device.type, enabled=False):
        return pool(queries, keys).view(batch, 1, height, width)


def _precise(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _key_blocks(keys: Tensor) -> list[slice]:
    batch, positions, _ = keys.shape
    budget = _CPU_BLOCK if keys.device.type == "cpu" else _GPU_BLOCK
    step = max(_MIN_KEYS_PER_BLOCK, budget // max(batch * positions, 1))
    return [slice(start, start + step) for start in range(0, positions, step)]


def _max_sigmoid(queries: Tensor, keys: Tensor) -> Tensor:
    """Sigmoid rises, so only each key's best query counts, in value and in gradient."""
    best = keys.new_empty(keys.shape[:2], dtype=torch.long)
    with torch.no_grad():
        for block in _key_blocks(keys):
            best[:, block] = (keys[:, block] @ queries.mT).argmax(dim=2)
    partners = queries.gather(1, best[..., None].expand_as(keys))
    return (partners.to(_precise(keys)) * keys).sum(dim=2).sigmoid()


class _MeanSigmoid(torch.autograd.Function):
    """Queries and keys (B, N, C) to gates (B, N). The backward pass recomputes each block."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor) -> Tensor:
        ctx.save_for_backward(queries, keys)
        gates = keys.new_empty(keys.shape[:2], dtype=_precise(keys))
        for block in _key_blocks(keys):
            affinity = (keys[:, block] @ queries.mT).sigmoid_()
            gates[:, block] = affinity.mean(dim=2, dtype=gates.dtype)
        return gates

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = ctx.saved_tensors
        # The mean's 1/N goes half before the products and half after. In fp16, all of it before
        # would underflow and all of it after would overflow.
        half_mean = keys.shape[1] ** -0.5
        key_scale = grad[..., None] * half_mean
        scaled_queries = queries * half_mean
        scaled_keys = (keys * key_scale).to(keys.dtype)

        grad_queries = torch.zeros_like(queries, dtype=grad.dtype)
        grad_keys = torch.empty_like(keys, dtype=grad.dtype)
        with torch.autocast(keys.device.type, enabled=False):
            for block in _key_blocks(keys):
                slope = (keys[:, block] @ queries.mT).sigmoid_()
                slope.addcmul_(slope, slope, value=-1)
                grad_keys[:, block] = slope @ scaled_queries
                grad_queries += slope.mT @ scaled_keys[:, block]
        return grad_queries.mul_(half_mean), grad_keys.mul_(key_scale)
