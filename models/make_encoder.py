#!/usr/bin/env python3
"""Write encoder.onnx: a small BERT-style encoder with seeded random weights, spelled out as exporters do."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 256, 512, 64, 2, 3


class Encoder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.random = np.random.default_rng(0)
        self.scope = "embeddings"

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: ArrayLike, dtype: type = np.float32) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weights(self, *shape: int, mean: float = 0, spread: float = 0.1) -> str:
        return self.constant(self.random.normal(mean, spread, shape))

    def linear(self, x: str, depth: int, columns: int) -> str:
        return self.op("Add", self.op("MatMul", x, self.weights(depth, columns)), self.weights(columns))

    def norm(self, x: str) -> str:
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        variance = self.op("ReduceMean", self.op("Pow", centred, self.constant(2)), axes=[-1])
        unit = self.op("Div", centred, self.op("Sqrt", self.op("Add", variance, self.constant(1e-12))))
        return self.op("Add", self.op("Mul", unit, self.weights(WIDTH, mean=1)), self.weights(WIDTH))

    def gelu(self, x: str) -> str:
        gate = self.op("Add", self.op("Erf", self.op("Div", x, self.constant(2**0.5))), self.constant(1))
        return self.op("Mul", self.op("Mul", x, gate), self.constant(0.5))

    def attention(self, x: str, mask: str) -> str:
        def heads(order: list[int]) -> str:
            shape = self.constant([0, 0, HEADS, WIDTH // HEADS], np.int64)
            return self.op("Transpose", self.op("Reshape", self.linear(x, WIDTH, WIDTH), shape), perm=order)

        q, k, v = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
        scores = self.op("Div", self.op("MatMul", q, k), self.constant((WIDTH // HEADS) ** 0.5))
        context = self.op("MatMul", self.op("Softmax", self.op("Add", scores, mask), axis=-1), v)
        context = self.op("Transpose", context, perm=[0, 2, 1, 3])
        return self.linear(self.op("Reshape", context, self.constant([0, 0, WIDTH], np.int64)), WIDTH, WIDTH)

    def embeddings(self) -> str:
        length = self.op("Shape", "input_ids", start=1)
        positions = self.op("Slice", self.weights(POSITIONS, WIDTH), self.constant([0], np.int64), length)
        return self.norm(self.op("Add", self.op("Gather", self.weights(VOCABULARY, WIDTH), "input_ids"), positions))

    def mask(self) -> str:
        rows = self.op("Unsqueeze", "attention_mask", self.constant([1, 2], np.int64))
        hidden = self.op("Sub", self.constant(1), self.op("Cast", rows, to=TensorProto.FLOAT))
        return self.op("Mul", hidden, self.constant(np.finfo(np.float32).min))

    def model(self) -> onnx.ModelProto:
        x, mask = self.embeddings(), self.mask()
        for layer in range(LAYERS):
            self.scope = f"layer{layer}"
            x = self.norm(self.op("Add", self.attention(x, mask), x))
            wide = self.gelu(self.linear(x, WIDTH, 4 * WIDTH))
            x = self.norm(self.op("Add", self.linear(wide, 4 * WIDTH, WIDTH), x))
        self.nodes[-1].output[0] = "hidden"
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "sequence"])
            for name in ("input_ids", "attention_mask")
        ]
        output = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["batch", "sequence", WIDTH])
        graph = helper.make_graph(self.nodes, "encoder", inputs, [output], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    model = Encoder().model()
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("encoder.onnx"))
