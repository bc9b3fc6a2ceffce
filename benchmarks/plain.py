"""The paper's equations on stock layers: the tests' oracle and the benchmarks' baseline.

The functions take the package's modules only as holders of weights and switches.
"""

import copy

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, GeneralizedRCNN, build_resnet_backbone
from torchvision.ops import deform_conv2d

from acfpn_d2.modeling.fast.layers import ChannelsLastConv2d, FoldedConv2d


def _affinity_flops(queries, keys, out_shape):
    return 2 * queries.numel() * keys[1]


# torch's counter doesn't know our operators, or torchvision's.
FLOP_FORMULAS = {
    torch.ops.acfpn.best_query: _affinity_flops,
    torch.ops.acfpn.mean_sigmoid: _affinity_flops,
    torch.ops.torchvision.deform_conv2d: (
        lambda x, weight, *_, out_shape: 2 * out_shape.numel() * weight[1:].numel()
    ),
    torch.ops.torchvision._deform_conv2d_backward: (
        lambda grad, x, weight, *_, out_shape: 4 * grad.numel() * weight[1:].numel()
    ),
}


def deform_conv3x3(x, offset, weight, bias, dilation):
    x, offset = x.to(weight.dtype), offset.to(weight.dtype)
    with torch.autocast("cpu", enabled=False):  # the CPU has no 16-bit kernel
        return deform_conv2d(x, offset, weight, bias, padding=dilation, dilation=dilation)


def attention_gate(query, key, pooling):
    affinity = torch.sigmoid(query.flatten(2).mT @ key.flatten(2))  # (B, query i, key j)
    pooled = affinity.mean(dim=1) if pooling == "avg" else affinity.max(dim=1).values
    return pooled.view(len(key), 1, *key.shape[2:])


def _conv_norm(layer, parts):
    x = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
    return F.group_norm(F.conv2d(x, layer.weight), 32, layer.norm.weight, layer.norm.bias)


def cem(module, c5):
    branches = []
    for path in module.paths:
        x = F.relu_(_conv_norm(path.reduce, [c5, *branches] if module.dense else [c5]))
        spacing = {"padding": path.dilation, "dilation": path.dilation}
        if path.offset is None:
            x = F.conv2d(x, path.conv.weight, path.conv.bias, **spacing)
        else:
            offset = F.conv2d(x, path.offset.weight, path.offset.bias, **spacing)
            x = deform_conv3x3(x, offset, path.conv.weight, path.conv.bias, path.dilation)
        branches.append(path.dropout(F.relu(x)))
    if module.global_context is not None:
        summary = F.relu(module.global_context(F.adaptive_avg_pool2d(c5, 1)))
        branches.append(summary.expand(-1, -1, *c5.shape[2:]))
    return _conv_norm(module.fuse, branches)


def am(module, context, c5):
    out = context
    value = None if module.value is None else module.value(context)
    for gate, source in ((module.cxam, context), (module.cnam, c5)):
        if gate is not None:
            query, key = gate.query(source), gate.key(source)
            if gate.affinity == "cosine":
                query, key = 6 * _unit(query), _unit(key - F.adaptive_avg_pool2d(key, 1))
            out = out + attention_gate(query, key, gate.pooling) * value
    return out if module.strength == 1 else module.strength * out


def _unit(x):
    return x / torch.sqrt((x * x).sum(dim=1, keepdim=True) + 1e-4)


def pyramid(backbone, images, dilated, fuse_type="sum"):
    """P2..P6 of an AC-FPN over res2..res5."""
    c = backbone.bottom_up(images)
    c5 = c["res5"]
    m = {5: backbone.fpn_lateral5(c5) + am(backbone.am, cem(backbone.cem, c5), c5)}
    for level in (4, 3, 2):
        lateral = getattr(backbone, f"fpn_lateral{level}")(c[f"res{level}"])
        m[level] = lateral + F.interpolate(m[level + 1], size=lateral.shape[2:], mode="nearest")
        if fuse_type == "avg":
            m[level] = m[level] / 2
    if dilated:
        m[5] = F.max_pool2d(m[5], kernel_size=1, stride=2)
    p = {f"p{level}": getattr(backbone, f"fpn_output{level}")(m[level]) for level in (2, 3, 4, 5)}
    if backbone.path is not None:
        p = dict(zip(p, backbone.path(list(p.values())), strict=True))
    return {**p, "p6": F.max_pool2d(p["p5"], kernel_size=1, stride=2)}


class _PlainBackbone(Backbone):
    size_divisibility = 32

    def __init__(self, cfg, ours):
        super().__init__()
        self.path = None
        for name, part in ours.named_children():
            setattr(self, name, copy.deepcopy(part))
        self.bottom_up = build_resnet_backbone(cfg, ShapeSpec(channels=3))
        for module in self.modules():
            if type(module) in (FoldedConv2d, ChannelsLastConv2d):
                module.__class__ = type(module).__base__
        self.dilated = cfg.MODEL.RESNETS.RES5_DILATION == 2

    def forward(self, images):
        return pyramid(self, images, self.dilated)


def detector(cfg, ours):
    """detectron2's own R-CNN, ResNet and heads around ``pyramid``, with our model's weights."""
    model = GeneralizedRCNN(cfg)
    model.backbone = _PlainBackbone(cfg, ours.backbone)
    missing = model.load_state_dict(ours.state_dict(), strict=False).missing_keys
    assert not missing, missing
    return model.to(ours.device, ours.pixel_mean.dtype)
