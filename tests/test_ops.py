import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from acfpn_d2.ops import (
    POOLINGS,
    attention_gate,
    concat_conv1x1,
    deform_conv3x3,
    depthwise_conv,
    narrow_conv3x3,
)
from benchmarks import plain
from benchmarks.measure import peak_bytes

from .support import assert_same_values_and_gradients

batches, widths, sides = st.integers(1, 3), st.integers(1, 5), st.integers(1, 9)
dilations = st.sampled_from([1, 2, 3, 24])


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@given(
    batches,
    widths,
    widths,
    sides,
    sides,
    dilations,
    st.sampled_from([0, 0.3, 4, 50]),
    st.booleans(),
)
@example(2, 3, 2, 27, 31, 24, 2, False)
@example(1, 1, 1, 1, 1, 3, 4, False)
def test_deform_conv_is_torchvisions(batch, c_in, c_out, h, w, dilation, reach, whole):
    inputs = leaves((batch, c_in, h, w), (batch, 18, h, w), (c_out, c_in, 3, 3), (c_out,))
    inputs[1].data *= reach
    if whole:  # on a cell the gradient is one-sided, and both must take the same side
        inputs[1].data.round_()
    outputs = (form(*inputs, dilation) for form in (deform_conv3x3, plain.deform_conv3x3))
    assert_same_values_and_gradients(*outputs, inputs)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e30, -1e30])
def test_wild_offsets_stay_in_their_position(device, value):
    x, weight = torch.ones(1, 2, 4, 5, device=device), torch.ones(1, 2, 3, 3, device=device)
    offset = torch.zeros(1, 18, 4, 5, device=device)
    expected = F.conv2d(x, weight, padding=1)
    offset[0, :, 1, 2] = value
    expected[0, 0, 1, 2] = 0 if abs(value) == 1e30 else float("nan")
    actual = deform_conv3x3(x, offset, weight, None, 1)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_coordinates_keep_their_fraction_under_bf16(device):
    x = (torch.arange(600, device=device) % 2.0).view(1, 1, 1, 600)
    weight = F.pad(torch.ones(1, 1, 1, 1, device=device), (1, 1, 1, 1))
    offset = torch.zeros(1, 18, 1, 600, device=device, dtype=torch.bfloat16)
    offset[:, 1::2] = 0.25
    with torch.autocast(device, torch.bfloat16):
        out = deform_conv3x3(x, offset, weight, None, 1)
    assert out[0, 0, 0, 590:594].tolist() == [0.25, 0.75, 0.25, 0.75]


def test_deform_conv_refuses_offsets_of_another_size():
    with pytest.raises(ValueError, match="offset"):
        deform_conv3x3(*leaves((1, 2, 4, 6), (1, 18, 6, 4), (2, 2, 3, 3), (2,)), 1)


@given(batches, widths, widths, sides, sides, dilations)
@example(2, 3, 18, 27, 31, 24)
def test_narrow_conv_is_a_convolution(batch, c_in, c_out, h, w, dilation):
    inputs = leaves((batch, c_in, h, w), (c_out, c_in, 3, 3), (c_out,))
    expected = F.conv2d(*inputs, padding=dilation, dilation=dilation)
    assert_same_values_and_gradients(narrow_conv3x3(*inputs, dilation), expected, inputs)


@given(batches, st.lists(widths, min_size=1, max_size=4), sides, sides)
def test_concat_conv_is_a_convolution_of_the_concatenation(batch, channels, h, w):
    shapes = [(batch, c, h, w) for c in channels]
    *maps, pooled, weight = inputs = leaves(*shapes, (batch, 2, 1, 1), (3, sum(channels) + 2, 1, 1))
    expected = F.conv2d(torch.cat([*maps, pooled.expand(-1, -1, h, w)], dim=1), weight)
    assert_same_values_and_gradients(concat_conv1x1([*maps, pooled], weight), expected, inputs)


@pytest.mark.parametrize("pooling", POOLINGS)
@given(batches, widths, sides, sides)
@example(2, 3, 37, 41)  # several blocks, the last one short
def test_gate_is_the_pooled_affinity_matrix(pooling, batch, channels, h, w):
    inputs = leaves(*[(batch, channels, h, w)] * 2)
    outputs = (form(*inputs, pooling) for form in (attention_gate, plain.attention_gate))
    assert_same_values_and_gradients(*outputs, inputs)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_gate_never_makes_the_whole_matrix(pooling):
    def step():
        attention_gate(query, key, pooling).sum().backward()

    query, key = leaves(*[(1, 2, 80, 100)] * 2)
    assert 8000 * 2 < peak_bytes(step, "cpu") / key.element_size() < 8000**2 / 10


@pytest.mark.parametrize("loss_scale", [1e-3, 1e3])
def test_gate_gradients_neither_underflow_nor_overflow_in_fp16(device, loss_scale):
    query = (100 + torch.randn(1, 2, 60, 60, device=device)).half().requires_grad_()
    key = (1e-3 * torch.rand(1, 2, 60, 60, device=device)).half().requires_grad_()
    wide = [x.detach().double().requires_grad_() for x in (query, key)]
    (attention_gate(query, key).sum() * loss_scale).backward()
    (plain.attention_gate(*wide, "avg").sum() * loss_scale).backward()
    torch.testing.assert_close(key.grad.double(), wide[1].grad, rtol=0.01, atol=0)
    torch.testing.assert_close(query.grad.double(), wide[0].grad, rtol=0.01, atol=2e-7)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 9), st.integers(1, 9)),
    kernel=st.sampled_from([3, 5, 7]),
    has_bias=st.booleans(),
)
def test_the_depthwise_convolution_is_torchs(shape, kernel, has_bias):
    shapes = [shape, (shape[1], 1, kernel, kernel), *([shape[1]] if has_bias else [])]
    inputs = [torch.randn(one, dtype=torch.float64, requires_grad=True) for one in shapes]
    x, weight, bias = [*inputs, None][:3]
    expected = F.conv2d(x, weight, bias, padding=kernel // 2, groups=shape[1])
    assert_same_values_and_gradients(depthwise_conv(x, weight, bias), expected, inputs)
