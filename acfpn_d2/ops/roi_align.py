"""ROIAlign as one sparse product over a channels-last map.

A bin's samples form a grid, so its weights are a product of one vector for each axis, and samples
that share a cell share a term. Shape letters: R regions, S bins a side, L cells on an axis.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def sparse_roi_align(
    x: Tensor, regions: Tensor, size: tuple[int, int], scale: float, sampling_ratio: int
) -> Tensor:
    """torchvision's ``roi_align`` with ``aligned=True``.

    Args:
        x: (B, C, H, W).
        regions: (R, 5), each an image's index and a box.

    Returns:
        (R, C, *size), channels-last.
    """
    _, channels, height, width = x.shape
    precise = torch.promote_types(x.dtype, torch.float32)
    boxes = regions[:, 1:].detach().to(precise).nan_to_num(0, 0, 0) * scale - 0.5
    down, top, lines = _axis(boxes[:, 1], boxes[:, 3], size[0], height, sampling_ratio)
    across, left, cells = _axis(boxes[:, 0], boxes[:, 2], size[1], width, sampling_ratio)

    # Each bin is cut into lines of the map, and each line into cells.
    shape = (len(regions), *size)
    bins = torch.arange(len(regions), device=x.device).view(-1, 1, 1)
    y_bin = (
        (bins * size[0] + torch.arange(size[0], device=x.device)[:, None]).expand(shape).flatten()
    )
    x_bin = (bins * size[1] + torch.arange(size[1], device=x.device)).expand(shape).flatten()
    image = regions[:, 0].long().view(-1, 1, 1).expand(shape).flatten()
    bin_of, y = _unroll(lines[y_bin], top[y_bin])
    line_weight = down[y_bin[bin_of], y]
    line_start = (image[bin_of] * height + y) * width
    line_bin = x_bin[bin_of]
    line_of, column = _unroll(cells[line_bin], left[line_bin])

    rows = line_start.index_select(0, line_of) + column
    weights = across.take((line_bin * width).index_select(0, line_of) + column)
    weights *= line_weight.index_select(0, line_of)
    counts = lines[y_bin] * cells[x_bin]
    table = x.permute(0, 2, 3, 1).reshape(-1, channels)
    if table.requires_grad:  # the backward pass sums in the table's dtype
        table = table.to(precise)
    out = F.embedding_bag(
        rows,
        table,
        counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=weights.to(table.dtype),
    )
    return out.to(x.dtype).view(*shape, channels).permute(0, 3, 1, 2)


def _axis(
    start: Tensor, end: Tensor, bins: int, length: int, sampling_ratio: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each bin's weights (R * S, L), its first cell and its number of cells."""
    step = ((end - start) / bins).view(-1, 1, 1)
    samples = step.ceil() if sampling_ratio <= 0 else torch.full_like(step, sampling_ratio)
    most = max(int(samples.max()), 1) if len(start) else 1
    sample, part = (torch.arange(n, device=start.device, dtype=start.dtype) for n in (most, bins))
    share = 1 / samples.clamp(min=1)
    position = start.view(-1, 1, 1) + part[:, None] * step + (sample + 0.5) * step * share
    used = ((sample < samples) & (position >= -1) & (position <= length)).flatten(0, 1)
    share = share.expand_as(position).flatten(0, 1) * used

    position = position.flatten(0, 1).clamp(0, length - 1)
    low = position.long()
    high, fraction = (low + 1).clamp(max=length - 1), position - low
    weights = position.new_zeros(len(position), length)
    weights.scatter_add_(1, low, share * (1 - fraction)).scatter_add_(1, high, share * fraction)
    first = low.where(used, length).amin(dim=1)
    return weights, first, (high.where(used, -1).amax(dim=1) + 1 - first).clamp(min=0)


def _unroll(counts: Tensor, firsts: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of consecutive numbers, laid end to end: each number's run, and the number."""
    run = torch.repeat_interleave(counts)
    shift = firsts - (counts.cumsum(0) - counts)
    return run, torch.arange(len(run), device=run.device) + shift.index_select(0, run)
