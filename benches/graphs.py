"""Small ONNX graphs that the benchmarks share."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

RANDOM = np.random.default_rng(0)
Feed = dict[str, NDArray[Any]]


class Graph:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "model.onnx"
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def ops(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        results = [f"{kind}{len(self.nodes)}.{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, results, results[0], **attributes))
        return results

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def sizes(self, *sizes: int) -> str:
        return self.constant(sizes, np.int64)

    def random(self, *shape: int, spread: float = 1, mean: float = 0) -> str:
        return self.constant(mean + spread * RANDOM.standard_normal(shape, np.float32))

    def constant(self, value: ArrayLike, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def save(self, feed: Feed, outputs: list[str], opset: int = 23, axes: tuple[str, ...] = ()) -> Path:
        """`axes` names the first axes of every input."""
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), [*axes, *array.shape[len(axes) :]]
            )
            for name, array in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "kernel", inputs, results, self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), self.path)
        return self.path


def token_kernel(
    graph: Graph, variant: str, dtype: type, rows: int, width: int, smoothed: bool = True
) -> tuple[Feed, list[str]]:
    narrow = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    feed: Feed = {"x": RANDOM.normal(size=(rows, 2 * width if variant == "silu-mul" else width)).astype(dtype)}

    def row() -> str:
        return graph.constant(RANDOM.uniform(0.5, 2, width))

    def wide(x: str) -> str:
        return graph.op("Cast", x, to=TensorProto.FLOAT)

    def codes(y: str) -> list[str]:
        u = wide(y) if variant == "plain" or not smoothed else graph.op("Mul", wide(y), row())
        scale = graph.op(
            "Div", graph.op("ReduceMax", graph.op("Abs", u), graph.constant([-1], np.int64)), graph.constant(127)
        )
        rounded = graph.op(
            "Clip", graph.op("Round", graph.op("Div", u, scale)), graph.constant(-127), graph.constant(127)
        )
        return [graph.op("Cast", rounded, to=TensorProto.INT8), scale]

    def norm(h: str) -> str:
        parts = (
            ("RMSNormalization", wide(h), row()) if "rms" in variant else ("LayerNormalization", wide(h), row(), row())
        )
        return graph.op("Cast", graph.op(*parts), to=narrow)

    if variant in ("plain", "smoothed"):
        return feed, codes("x")
    if variant == "silu-mul":
        bounds = ([0], [width]), ([width], [2 * width])
        gates, values = (
            graph.op("Slice", "x", *(graph.constant(at, np.int64) for at in (*pair, [1]))) for pair in bounds
        )
        silu = graph.op("Mul", gates := wide(gates), graph.op("Sigmoid", gates))
        return feed, codes(graph.op("Mul", graph.op("Cast", silu, to=narrow), values))
    if variant == "two-branch":
        return feed, codes(norm("x")) + codes(norm("x"))
    feed["residual"] = RANDOM.normal(size=(rows, width)).astype(dtype)
    y = norm(h := graph.op("Add", "x", "residual"))
    return feed, [*codes(y), *(codes(norm(h)) if "two" in variant else []), y if "post" in variant else h]


def attention_graph(folder: Path, feed: Feed, int8: bool = False, order: tuple[int, ...] = (0, 1, 2, 3)) -> Path:
    graph = Graph(folder)

    def coded(x: str, scale: float, dtype: type) -> str:
        coding = graph.constant(scale), graph.constant(0, dtype)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *coding), *coding) if int8 else x

    def cast(x: str, dtype: np.dtype[Any]) -> str:
        return x if feed["q"].dtype == np.float32 else graph.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    q, k, v = (
        graph.op("Transpose", coded(cast(name, np.dtype(np.float32)), 0.04, np.int8), perm=order) for name in "qkv"
    )
    scores = graph.op("MatMul", q, graph.op("Transpose", k, perm=[0, 1, 3, 2]))
    weights = graph.op("Softmax", graph.op("Mul", scores, graph.constant(feed["q"].shape[-1] ** -0.5)))
    out = graph.op("Transpose", graph.op("MatMul", coded(weights, 1 / 2550, np.uint8), v), perm=order)
    return graph.save(feed, [cast(out, feed["q"].dtype)], 17)
