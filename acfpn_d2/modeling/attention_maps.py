"""What the context branch responds to, as in the paper's Figure 6."""

import torch.nn.functional as F
from torch import Tensor

from .acfpn import ACFPN


def attention_maps(backbone: ACFPN, images: Tensor) -> dict[str, Tensor]:
    """Maps (B, H, W) at the size of ``images``, for the parts that the backbone has.

    "cem", "cem+cnam" and "cem+cnam+cxam" are the context's root mean square over its channels, as
    each gate is added. "cnam" and "cxam" are the gates, in 0..1.
    """
    c5 = backbone.bottom_up(images)[backbone.in_features[-1]]
    context = backbone.cem(c5)
    gates = backbone.am.gates(context, c5)
    responses, used = {"cem": context}, []
    for name in sorted(gates):
        used.append(name)
        responses["+".join(["cem", *used])] = backbone.am.weigh(context, [gates[n] for n in used])
    maps = {name: x.square().mean(dim=1, keepdim=True).sqrt() for name, x in responses.items()}
    maps.update(sorted(gates.items()))
    size = images.shape[2:]
    return {name: F.interpolate(x, size, mode="bilinear")[:, 0] for name, x in maps.items()}
