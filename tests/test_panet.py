"""PANet's parts against their definitions, written out region by region."""

import pytest
import torch
import torch.nn.functional as F
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from torchvision.ops import roi_align

from acfpn_d2 import InputError
from acfpn_d2.config import assign

from .support import assert_same_values_and_gradients, narrowed, randomise

STRIDES = (4, 8, 16, 32)
# Small and large boxes, which plain FPN would each read from one level only.
BOXES = [[[3, 5, 20, 30], [0, 0, 127, 95], [100.5, 60.2, 140, 110]], [], [[40, 10, 42, 11]]]


def panet(**settings):
    cfg = narrowed("mask_panet_acfpn_R50.yaml")
    heads = {"ROI_BOX_HEAD.NORM": "GN", "ROI_MASK_HEAD.NORM": "GN", "ROI_MASK_HEAD.CONV_DIM": 128}
    heads |= {"ROI_BOX_HEAD.CONV_DIM": 64, "ROI_HEADS.NUM_CLASSES": 3}
    assign(cfg, {f"MODEL.{key}": value for key, value in (heads | settings).items()})
    return build_model(cfg)


def levels_of(images, device="cpu"):
    shapes = ((images, 64, 96 // stride, 128 // stride) for stride in STRIDES)
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def block(conv, x, stride=1):
    x = F.conv2d(x, conv.weight, stride=stride, padding=1)
    return F.relu(F.group_norm(x, 32, conv.norm.weight, conv.norm.bias))


def adaptive(first_layers, levels, boxes, size):
    merged = []
    for image, own in enumerate(boxes):
        for box in own.tensor.double():
            views = [
                block(conv, roi_align(x[image, None], [box[None]], size, 1 / stride, aligned=True))
                for conv, x, stride in zip(first_layers, levels, STRIDES, strict=True)
            ]
            merged.append(torch.cat(views).amax(dim=0))
    return torch.stack(merged)


def boxes_on(device):
    return [Boxes(torch.tensor(own, device=device).view(-1, 4)) for own in BOXES]


def test_the_bottom_up_path():
    path, p = randomise(panet().backbone.path).double(), levels_of(2)
    n = [p[0]]
    for i in range(3):
        n.append(block(path.out[i], block(path.down[i], n[i], stride=2) + p[i + 1]))
    flat = (torch.cat([x.flatten() for x in out]) for out in (path(p), n))
    assert_same_values_and_gradients(*flat, [*p, *path.parameters()])


def test_the_heads_and_the_last_level_read_the_path():
    backbone = panet().backbone.eval()
    seen = []
    backbone.path.register_forward_hook(lambda _, __, out: seen.extend(out))
    out = backbone(torch.randn(1, 3, 96, 128))
    torch.testing.assert_close(list(out.values()), [*seen, seen[-1][..., ::2, ::2]])


def test_the_box_head_pools_every_level(device):
    heads = randomise(panet(**{"ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0}).roi_heads)
    heads, levels, boxes = heads.to(device).double(), levels_of(3, device), boxes_on(device)
    head = heads.box_head
    x = adaptive(head.conv1, levels, boxes, 7)
    x = block(head.conv4, block(head.conv3, block(head.conv2, x)))
    expected = F.relu(head.fc1(x.flatten(1)))
    actual = head(heads.box_pooler(levels, boxes))
    assert_same_values_and_gradients(actual, expected, [*levels, *head.parameters()])
    assert not torch.equal(head.conv1[0].weight, head.conv1[1].weight)


def test_the_mask_head_adds_one_fully_connected_map_to_every_class(device):
    heads = randomise(panet(**{"ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 0}).roi_heads)
    heads, levels, boxes = heads.to(device).double(), levels_of(3, device), boxes_on(device)
    head = heads.mask_head
    third = block(
        head.mask_fcn3, block(head.mask_fcn2, adaptive(head.mask_fcn1, levels, boxes, 14))
    )
    by_class = head.predictor(F.relu(head.deconv(block(head.mask_fcn4, third))))
    side = block(head.fusion[1], block(head.fusion[0], third))
    assert side.shape == (4, 64, 14, 14)
    expected = by_class + F.relu(head.fusion[3](side.flatten(1))).view(4, 1, 28, 28)
    actual = head.layers(heads.mask_pooler(levels, boxes))
    assert_same_values_and_gradients(actual, expected, [*levels, *head.parameters()])


def test_a_batch_without_objects_trains_every_parameter_and_an_image_may_have_no_detections():
    model = panet(**{"ROI_HEADS.SCORE_THRESH_TEST": 1.0})
    nothing = Instances(
        (64, 96),
        gt_boxes=Boxes(torch.zeros(0, 4)),
        gt_classes=torch.zeros(0, dtype=torch.long),
        gt_masks=BitMasks(torch.zeros(0, 64, 96)),
    )
    batch = [{"image": 255 * torch.rand(3, 64, 96), "instances": nothing} for _ in range(2)]
    with EventStorage():
        losses = model(batch)
    sum(losses.values()).backward()
    assert losses["loss_mask"] == 0
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
    with torch.no_grad():
        assert model.eval()(batch)[1]["instances"].pred_masks.shape == (0, 64, 96)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ROI_BOX_HEAD.NUM_CONV", 0),
        ("ROI_MASK_HEAD.NUM_CONV", 1),
        ("ROI_MASK_HEAD.CONV_DIM", 32),
        ("ROI_HEADS.NAME", "StandardROIHeads"),
    ],
)
def test_heads_that_cannot_be_panets_are_refused(key, value):
    with pytest.raises(InputError, match=key), torch.no_grad():
        panet(**{key: value}).eval()([{"image": torch.rand(3, 64, 64)}])
