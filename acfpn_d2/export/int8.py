"""8 bits for the layers that hold the arithmetic, as ONNX's QuantizeLinear and DequantizeLinear.

Each runtime fuses those pairs into its own integer kernels. What places or scores an object stays in
float32: offsets, sampling, gates, and each head's last layer.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..inference.runtimes import Session
from .tracing import drop_unused

K = eval(os.environ.get("K", "{}"))
_PRECISE = re.compile(
    r"predictor|objectness_logits|anchor_deltas|cls_score|bbox_pred|score_lowres|/am/"
)
_LEAST_OUTPUTS, _LEAST_INPUTS = 32, 16  # the offsets have 18 outputs, a 7x7 depthwise layer 1 input

Ranges = dict[str, tuple[np.ndarray, np.ndarray]]  # by tensor: each channel's least and greatest


class Quantizer:
    """Turns a float32 model into an 8-bit one, in place.

    Args:
        target: "openvino", "onnxruntime" or "tensorrt".
    """

    def __init__(self, model: Any, target: str) -> None:
        self.model, self.graph, self.target = model, model.graph, target
        self.stored = {one.name: one for one in self.graph.initializer}
        self.readers = defaultdict(list)
        for node in self.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.layers = list(filter(self._is_worth_it, self.graph.node))
        # By tensor: the axis of its channels.
        self.tensors = {
            node.input[0]: -1 if node.op_type == "MatMul" else 1 for node in self.layers
        }
        self.results = set()
        if target == "onnxruntime":  # its integer convolution gives only 8 bits
            self.results = {self._result_of(node) for node in self.layers if node.op_type == "Conv"}
            self.tensors |= dict.fromkeys(self.results, 1)

    def _is_worth_it(self, node: Any) -> bool:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[1] not in self.stored:
            return False
        shape = list(self.stored[node.input[1]].dims)
        if node.op_type == "MatMul":
            shape.reverse()
        is_depthwise = shape[1] == 1
        if K.get("skip") and re.search(K["skip"], node.name):
            return False
        return shape[0] >= _LEAST_OUTPUTS and not is_depthwise and not _PRECISE.search(node.name)

    def _result_of(self, node: Any) -> str:
        """After its ReLU, which the rounding to unsigned numbers does by itself."""
        readers = self.readers[node.output[0]]
        return (readers[0] if [one.op_type for one in readers] == ["Relu"] else node).output[0]

    def measure(self, inputs: Iterable[tuple[Any, ...]], scratch: Path) -> Ranges:
        probe = onnx.ModelProto()
        probe.CopyFrom(self.model)
        names = []
        ranks = {node.input[0]: {"Conv": 4, "Gemm": 2}.get(node.op_type) for node in self.layers}
        for name, axis in self.tensors.items():
            source, axes = name, [0, 2, 3] if ranks.get(name, 4) == 4 else [0]
            if axis == -1:
                source = f"{name}:rows"
                probe.graph.node.append(helper.make_node("Flatten", [name], [source], axis=-1))
            probe.graph.initializer.append(numpy_helper.from_array(np.array(axes), f"{name}:axes"))
            for end in ("Min", "Max"):
                names.append(f"{name}:{end}")
                probe.graph.node.append(
                    helper.make_node(
                        f"Reduce{end}", [source, f"{name}:axes"], names[-1:], keepdims=0
                    )
                )
        onnx.save(probe, file := scratch / "probe.onnx")
        session = Session(file, also=names)
        runs = [
            {name: x.numpy() for name, x in session(*one).items() if name in names}
            for one in inputs
        ]
        return {
            name: tuple(np.stack([run[f"{name}:{end}"] for run in runs]) for end in ("Min", "Max"))
            for name in self.tensors
        }

    def _store(self, name: str, values: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def apply(self, ranges: Ranges) -> None:
        added: dict[str, list[Any]] = {}
        balance, offsets = {}, {}
        layers = {id(node) for node in self.layers}
        for name, (low, high) in ranges.items():
            low, high = np.minimum(low, 0), np.maximum(high, 0)
            readers = self.readers[name]
            own = [node for node in readers if id(node) in layers]
            nodes, source = [], name
            reach = np.maximum(-low, high).max(axis=0)
            uneven = reach.max() / (np.median(reach) + 1e-12)
            if (
                own
                and name not in self.results
                and uneven > K.get("uneven", 1e9)
                and not any(n.op_type == "Add" for n in readers)
            ):
                factor = (reach.clip(min=reach.max() / 300) / reach.max()) ** -K.get("alpha", 0.5)
                balance[name] = factor
                low, high = low * factor, high * factor
                shaped = factor.reshape(-1, 1, 1) if own[0].op_type == "Conv" else factor
                source = f"{name}:balanced"
                nodes.append(
                    helper.make_node(
                        "Mul", [name, self._store(f"{name}:balance", shaped.astype("f"))], [source]
                    )
                )
            q = K.get("q", 0.5)
            least, most = np.quantile(low.min(axis=1), 1 - q), np.quantile(high.max(axis=1), q)
            if self.target == "tensorrt":
                step, zero = max(-least, most, 1e-9) / 127, np.int8(0)
            else:
                step = max(most - least, 1e-9) / 255
                zero = np.uint8(round(-least / step))
            offsets[name] = zero
            grid = [
                self._store(f"{name}:step", np.array(step, "f")),
                self._store(f"{name}:zero", np.array(zero)),
            ]
            nodes.append(helper.make_node("QuantizeLinear", [source, *grid], [f"{name}:int8"]))
            nodes.append(
                helper.make_node("DequantizeLinear", [f"{name}:int8", *grid], [f"{name}:rounded"])
            )
            added[name] = nodes
            for node in readers:
                if (
                    id(node) in layers
                    or name in self.results
                    or (node.op_type == "Add" and K.get("add", 1))
                ):
                    node.input[:] = [
                        f"{name}:rounded" if one == name else one for one in node.input
                    ]

        first = []
        for number, node in enumerate(self.layers):
            source = node.input[0].removesuffix(":rounded")
            weight = numpy_helper.to_array(self.stored[node.input[1]])
            axis = 1 if node.op_type == "MatMul" else 0
            rows = np.moveaxis(weight, axis, 0)
            if source in balance:
                rows = rows / balance[source].reshape(-1, *[1] * (rows.ndim - 2))
            top = K.get("top", 63) if offsets[source] > 16 else K.get("top0", 63)
            step = np.abs(rows).reshape(len(rows), -1).max(axis=1).clip(min=1e-12) / top
            rounded = np.moveaxis(np.rint(rows / step.reshape(-1, *[1] * (rows.ndim - 1))), 0, axis)
            name = f"{node.input[1]}:{number}"
            parts = [
                self._store(f"{name}:int8", rounded.astype(np.int8)),
                self._store(f"{name}:step", step.astype("f")),
                self._store(f"{name}:zero", np.zeros(len(step), np.int8)),
            ]
            first.append(helper.make_node("DequantizeLinear", parts, [name], axis=axis))
            node.input[1] = name
        nodes = first
        for node in self.graph.node:
            nodes.append(node)
            for name in node.output:
                nodes += added.get(name, ())
        self.graph.CopyFrom(
            helper.make_graph(
                nodes, self.graph.name, self.graph.input, self.graph.output, self.graph.initializer
            )
        )
        drop_unused(self.graph)
