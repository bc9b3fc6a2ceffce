"""From a detector's function of tensors to a tidy ONNX graph."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..checkpoint.exported import import_onnx
from ..inference.runtimes import SETTINGS
from .graph import DetectorGraph, exporting_bicubic

OPSET = 18  # RoiAlign has half-pixel coordinates since 16, and Resize antialiasing since 18
_SMALL = 16  # values in a constant


def trace(
    graph: DetectorGraph, example: tuple[Any, ...], settings: Mapping[str, np.ndarray]
) -> Any:
    """``settings`` take the place of the inputs of their names. The maps keep their names."""
    onnx, _ = import_onnx()
    free = {name: {0: "detections"} for name in graph.results}
    with (
        io.BytesIO() as buffer,
        torch.no_grad(),
        warnings.catch_warnings(),
        exporting_bicubic(OPSET),
    ):
        warnings.simplefilter("ignore")  # of branches on shapes, which the comparison is there for
        torch.onnx.export(
            graph,
            example,
            buffer,  # type: ignore[arg-type]
            input_names=["image", *SETTINGS][: len(example)],
            output_names=[*graph.results, *graph.maps],
            dynamic_axes={"image": {0: "height", 1: "width"}, **free},
            opset_version=OPSET,
            dynamo=False,  # detectron2's heads trace, but torch.export can't follow them
        )
        model = onnx.load_from_string(buffer.getvalue())
    body = model.graph
    _drop_splits_by_image(body)
    _drop_branches_for_no_boxes(body)
    _fold_constants(body)
    _share_repeats(body)
    del body.input[1:], body.output[len(graph.results) :]
    body.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in settings.items())
    drop_unused(body)
    return model


def _drop_splits_by_image(graph: Any) -> None:
    """detectron2 splits its results by image, and the trace has frozen the one image's count."""
    for node in graph.node:
        if node.op_type == "Split" and len(node.output) == 1:
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]


def _drop_branches_for_no_boxes(graph: Any) -> None:
    """torchvision's NMS has one, in which OpenVINO gives a stray index. NMS needs none."""
    nodes = []
    for node in graph.node:
        branches = (one.g for one in node.attribute if one.name == "else_branch")
        usual = next(
            (x for x in branches if "NonMaxSuppression" in [n.op_type for n in x.node]), None
        )
        if usual:
            nodes += usual.node
            node.op_type, node.input[:] = "Identity", [usual.output[0].name]
            del node.attribute[:]
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _fold_constants(graph: Any) -> None:
    """Quantisation needs each weight as a stored tensor, as TensorRT does many an argument."""
    from onnx import numpy_helper
    from onnx.reference import ReferenceEvaluator

    stored = {one.name: one for one in graph.initializer}
    folded = []
    values: Any
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant":
            values = [numpy_helper.to_array(node.attribute[0].t)]
        elif node.op_type != "If" and all(name in stored for name in node.input):
            inputs = {name: numpy_helper.to_array(stored[name]) for name in node.input}
            values = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, inputs)
        else:
            continue
        folded.append(index)
        for name, value in zip(node.output, values, strict=True):
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
            stored[name] = graph.initializer[-1]
    for index in reversed(folded):
        del graph.node[index]


def _share_repeats(graph: Any) -> None:
    """A trace works out each size again wherever it is used, and a runtime's start pays by node."""
    from onnx.numpy_helper import to_array

    first: dict[Any, str] = {}
    stand_in = {}
    for one in graph.initializer:
        if math.prod(one.dims) <= _SMALL:
            content = one.data_type, tuple(one.dims), to_array(one).tobytes()
            stand_in[one.name] = first.setdefault(content, one.name)
    for node in graph.node:
        node.input[:] = [stand_in.get(name, name) for name in node.input]
        if len(node.output) == 1:
            work = node.op_type, *node.input, *(one.SerializeToString() for one in node.attribute)
            stand_in[node.output[0]] = first.setdefault(work, node.output[0])


def drop_unused(graph: Any) -> None:
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(_read_by(graph.node[index]))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def _read_by(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)
