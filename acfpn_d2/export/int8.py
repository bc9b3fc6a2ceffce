"""8 bits for the layers that hold the arithmetic, as ONNX's QuantizeLinear and DequantizeLinear.

Each runtime fuses those pairs into its own integer kernels. What places or scores an object stays
in float32: offsets, sampling, gates, and each head's last layer.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..inference.runtimes import Session
from .tracing import drop_unused

Target = Literal["openvino", "onnxruntime", "tensorrt"]

_PRECISE = re.compile(
    r"predictor|objectness_logits|anchor_deltas|cls_score|bbox_pred|score_lowres|/am/"
)
# Offsets have 18 outputs. Depthwise layers have 1 input, and stems, which lose the most, have 3.
_LEAST_OUTPUTS, _LEAST_INPUTS = 32, 16
_UNCLIPPED = 0.75  # of the images. Room for the others' peaks would coarsen every value
_WEIGHT_ON_CPUS = 63  # without VNNI, x86 adds two products in 16 bits, which 127 would overflow
_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")


class Range(NamedTuple):
    """What a tensor usually holds. ``means`` has a value for each channel."""

    low: float
    high: float
    means: np.ndarray


class Quantizer:
    """Turns a float32 model into an 8-bit one, in place."""

    def __init__(self, model: Any, target: Target) -> None:
        self.model, self.graph, self.target = model, model.graph, target
        self.stored = {one.name: one for one in self.graph.initializer}
        self.readers = defaultdict(list)
        for node in self.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.layers = list(filter(self._is_worth_it, self.graph.node))
        self.results: dict[str, str] = {}
        if target == "onnxruntime":  # its integer convolution gives only 8 bits
            convs = (node for node in self.layers if node.op_type == "Conv")
            self.results = dict.fromkeys(map(self._result_of, convs), "Conv")
        # Those to round, each with its kind of layer.
        self.tensors = {node.input[0]: node.op_type for node in self.layers} | self.results

    def _is_worth_it(self, node: Any) -> bool:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[1] not in self.stored:
            return False
        shape = list(self.stored[node.input[1]].dims)
        outputs, inputs, *_ = shape[::-1] if node.op_type == "MatMul" else shape
        is_wide = outputs >= _LEAST_OUTPUTS and inputs >= _LEAST_INPUTS
        return is_wide and not _PRECISE.search(node.name)

    def _result_of(self, node: Any) -> str:
        """After its ReLU, which the rounding to unsigned numbers does by itself."""
        readers = self.readers[node.output[0]]
        return (readers[0] if [one.op_type for one in readers] == ["Relu"] else node).output[0]

    def measure(self, inputs: Iterable[tuple[Any, ...]], scratch: Path) -> dict[str, Range]:
        """``inputs`` are a ``Session``'s. The graph itself reduces the tensors, to spare memory."""
        probe = onnx.ModelProto()
        probe.CopyFrom(self.model)
        nodes, names = probe.graph.node, []
        for name, kind in self.tensors.items():
            source, axes = name, np.array([0, 2, 3] if kind == "Conv" else [0])
            if kind == "MatMul":
                nodes.append(helper.make_node("Flatten", [name], [source := f"{name}:2d"], axis=-1))
            probe.graph.initializer.append(numpy_helper.from_array(axes, f"{name}:axes"))
            for how in _REDUCTIONS:
                names.append(f"{name}:{how}")
                nodes.append(
                    helper.make_node(how, [source, f"{name}:axes"], names[-1:], keepdims=0)
                )
        onnx.save(probe, file := scratch / "probe.onnx")
        session = Session(file, also=names)
        runs = [session(*one) for one in inputs]

        def range_of(name: str) -> Range:
            low, high, means = (np.stack([x[f"{name}:{how}"] for x in runs]) for how in _REDUCTIONS)
            least = np.quantile(low.min(axis=1), 1 - _UNCLIPPED)
            most = np.quantile(high.max(axis=1), _UNCLIPPED)
            return Range(min(float(least), 0), max(float(most), 1e-9), means.mean(axis=0))

        return {name: range_of(name) for name in self.tensors}

    def apply(self, ranges: Mapping[str, Range]) -> None:
        nodes = [self._round_weight(node, ranges[node.input[0]].means) for node in self.layers]
        rounding = {name: self._round_tensor(name, own) for name, own in ranges.items()}
        for node in self.graph.node:
            nodes += [node, *(new for name in node.output for new in rounding.get(name, ()))]
        del self.graph.node[:]
        self.graph.node.extend(nodes)
        drop_unused(self.graph)

    def _round_tensor(self, name: str, own: Range) -> list[Any]:
        if self.target == "tensorrt":  # it has no zero point
            step, zero = max(-own.low, own.high) / 127, np.array(0, np.int8)
        else:
            step = (own.high - own.low) / 255
            zero = np.array(round(-own.low / step), np.uint8)
        grid = self._store(name, step=np.array(step, np.float32), zero=zero)
        whole, rounded = f"{name}:int8", f"{name}:rounded"
        for node in self.readers[name]:
            # A shortcut's sum too, or the runtime would keep a float32 copy for it.
            if name in self.results or node.op_type == "Add" or node in self.layers:
                node.input[:] = [rounded if one == name else one for one in node.input]
        return [
            helper.make_node("QuantizeLinear", [name, *grid], [whole]),
            helper.make_node("DequantizeLinear", [whole, *grid], [rounded]),
        ]

    def _round_weight(self, node: Any, means: np.ndarray) -> Any:
        """With a step for each output. The bias makes up for the error on a mean input."""
        axis, name = int(node.op_type == "MatMul"), f"{node.name}:weight"
        weight = np.moveaxis(numpy_helper.to_array(self.stored[node.input[1]]), axis, 0)
        rows = weight.reshape(*weight.shape[:2], -1)
        top = 127 if self.target == "tensorrt" else _WEIGHT_ON_CPUS
        steps = abs(rows).max(axis=(1, 2), keepdims=True).clip(min=1e-12) / top
        whole = np.rint(rows / steps)
        if len(node.input) > 2 and len(means) == rows.shape[1]:
            bias = numpy_helper.to_array(self.stored[node.input[2]])
            error = (whole * steps - rows).sum(axis=2) @ means
            (node.input[2],) = self._store(name, bias=bias - error)
        whole = np.moveaxis(whole.reshape(weight.shape), 0, axis).astype(np.int8)
        parts = self._store(name, int8=whole, step=steps.ravel(), zero=np.zeros(len(rows), np.int8))
        node.input[1] = name
        return helper.make_node("DequantizeLinear", parts, [name], axis=axis)

    def _store(self, prefix: str, **arrays: np.ndarray) -> list[str]:
        tensors = [numpy_helper.from_array(x, f"{prefix}:{name}") for name, x in arrays.items()]
        self.graph.initializer.extend(tensors)
        return [one.name for one in tensors]
