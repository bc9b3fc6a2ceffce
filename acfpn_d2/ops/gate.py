"""The attention gate, in memory linear in the number of positions.

The loops over blocks are torch operators, so that a compiled graph serves every image size.
Queries and keys are (B, N, C) in them.
"""

from typing import Any

import torch
from torch import Tensor

from .tracing import exporting

POOLINGS = ("avg", "max")

# Affinities held at once. A CPU wants them in its cache; a GPU wants few launches.
_CPU_BLOCK = 2**21
_GPU_BLOCK = 2**24
_MIN_KEYS_PER_BLOCK = 32


def attention_gate(
    query: Tensor, key: Tensor, pooling: str = "avg", blocked: bool = True
) -> Tensor:
    """``gate[j] = pool over i of sigmoid(query[:, i] . key[:, j])``, without the N x N matrix.

    Args:
        query, key: (B, C, H, W).
        pooling: "avg" or "max".
        blocked: False makes the whole matrix after all, as an exported graph always does.

    Returns:
        (B, 1, H, W), in the inputs' dtype or fp32, whichever is wider.
    """
    if pooling not in POOLINGS:
        raise ValueError(f"pooling is {pooling!r}, not one of {POOLINGS}")
    batch, _, height, width = key.shape
    queries, keys = (x.flatten(2).transpose(1, 2).contiguous() for x in (query, key))
    blocked = blocked and not exporting()
    if pooling == "avg":
        gates = (_blocked_mean_sigmoid if blocked else _mean_sigmoid)(queries, keys)
    else:  # sigmoid rises, so only each key's best query counts, in value and in gradient
        best = (_blocked_best_query if blocked else _best_query)(queries, keys)
        partners = queries.gather(1, best[..., None].expand_as(keys))
        gates = (partners.to(_precise(keys)) * keys).sum(dim=2).sigmoid()
    return gates.view(batch, 1, height, width)


def _precise(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _affinities(queries: Tensor, keys: Tensor) -> Tensor:
    return keys @ queries.transpose(1, 2)


def _mean_sigmoid(queries: Tensor, keys: Tensor) -> Tensor:
    return _affinities(queries, keys).sigmoid_().mean(dim=2, dtype=_precise(keys))


def _best_query(queries: Tensor, keys: Tensor) -> Tensor:
    return _affinities(queries, keys).argmax(dim=2)


def _key_blocks(keys: Tensor) -> list[slice]:
    batch, positions, _ = keys.shape
    budget = _CPU_BLOCK if keys.device.type == "cpu" else _GPU_BLOCK
    step = max(_MIN_KEYS_PER_BLOCK, budget // max(batch * positions, 1))
    return [slice(start, start + step) for start in range(0, positions, step)]


def _in_own_dtype(keys: Tensor) -> torch.autocast:
    """The inputs' dtype decides, so that the backward pass recomputes the very same blocks."""
    return torch.autocast(keys.device.type, enabled=False)


@torch.library.custom_op("acfpn::best_query", mutates_args=())
def _blocked_best_query(queries: Tensor, keys: Tensor) -> Tensor:
    best = keys.new_empty(keys.shape[:2], dtype=torch.long)
    with _in_own_dtype(keys):
        for block in _key_blocks(keys):
            best[:, block] = _best_query(queries, keys[:, block])
    return best


@torch.library.custom_op("acfpn::mean_sigmoid", mutates_args=())
def _blocked_mean_sigmoid(queries: Tensor, keys: Tensor) -> Tensor:
    gates = keys.new_empty(keys.shape[:2], dtype=_precise(keys))
    with _in_own_dtype(keys):
        for block in _key_blocks(keys):
            gates[:, block] = _mean_sigmoid(queries, keys[:, block])
    return gates


@torch.library.custom_op("acfpn::mean_sigmoid_backward", mutates_args=())
def _mean_sigmoid_backward(grad: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    # The mean's 1/N goes half before the products and half after. In fp16, all of it before
    # would underflow and all of it after would overflow.
    half_mean = keys.shape[1] ** -0.5
    key_scale = grad[..., None] * half_mean
    scaled_queries = queries * half_mean
    scaled_keys = (keys * key_scale).to(keys.dtype)

    grad_queries = torch.zeros_like(queries, dtype=grad.dtype)
    grad_keys = torch.empty_like(keys, dtype=grad.dtype)
    with _in_own_dtype(keys):
        for block in _key_blocks(keys):
            slope = _affinities(queries, keys[:, block]).sigmoid_()
            slope.addcmul_(slope, slope, value=-1)
            grad_keys[:, block] = slope @ scaled_queries
            grad_queries += slope.mT @ scaled_keys[:, block]
    return grad_queries.mul_(half_mean).to(keys.dtype), grad_keys.mul_(key_scale).to(keys.dtype)


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_blocked_mean_sigmoid.register_autograd(
    lambda ctx, grad: _mean_sigmoid_backward(grad, *ctx.saved_tensors), setup_context=_keep_inputs
)
# The results' shapes, for the compiler.
_blocked_best_query.register_fake(lambda _, keys: keys.new_empty(keys.shape[:2], dtype=torch.long))
_blocked_mean_sigmoid.register_fake(
    lambda _, keys: keys.new_empty(keys.shape[:2], dtype=_precise(keys))
)
_mean_sigmoid_backward.register_fake(lambda _, *inputs: tuple(map(torch.empty_like, inputs)))
