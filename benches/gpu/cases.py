"""Graphs that between them reach every kernel, at sizes on both sides of its tiles."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from graphs import RANDOM, Feed, Graph, token_kernel
from onnx import TensorProto

from . import models

Build = Callable[[Path], tuple[Path, Feed]]
INT8, INT4, FP8 = (["--min-snr=0", "--quantize", kind] for kind in ("int8", "int4", "fp8"))
FP8_LAYERS = [*FP8, "--attention", "int8"]


@dataclass
class Case:
    name: str
    build: Build
    # Each is a way to compile it. `--f16` is for the GPU's run alone.
    modes: list[list[str]]


class Bundle(Graph):
    """Several independent computations in one model, which saves starting a process for each."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.feed: Feed = {}

    def input(self, *shape: int, dtype: Any = np.float32, values: Any = None) -> str:
        if values is None and np.issubdtype(dtype, np.integer):
            values = RANDOM.integers(max(np.iinfo(dtype).min, -999), min(np.iinfo(dtype).max, 999) + 1, shape)
        name = f"x{len(self.feed)}"
        self.feed[name] = np.asarray(RANDOM.normal(size=shape) if values is None else values).astype(dtype)
        return name


def bundle(outputs: Callable[[Bundle], Iterator[str]]) -> Build:
    def build(folder: Path) -> tuple[Path, Feed]:
        graph = Bundle(folder)
        return graph.save(graph.feed, list(outputs(graph))), graph.feed

    return build


def elementwise(g: Bundle) -> Iterator[str]:
    x, y, whole = g.input(3, 67, 129), g.input(67, 1), g.input(5, 33, dtype=np.int64)
    for kind in "Abs Ceil Cos Erf Exp Floor Gelu Neg Reciprocal Relu Round Sigmoid Sin Tanh".split():
        yield g.op(kind, x)
    yield from (g.op(kind, x, y) for kind in "Add Div Less Max Min Mul Sub".split())
    yield g.op("Where", g.op("Less", x, y), g.op("Log", g.op("Abs", x)), g.op("Pow", g.op("Abs", y), x))
    yield g.op("Div", g.op("Mul", whole, whole), g.constant(7, np.int64))
    yield g.op("Sqrt", g.op("Abs", g.input(1100, 1031, dtype=np.float64)))
    kinds = "FLOAT16 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ INT8 UINT16 BOOL".split()
    fourth = g.op("Mul", square := g.op("Mul", y, y), square)
    for kind in kinds:
        narrow = g.op("Cast", g.op("Mul", x, g.op("Mul", fourth, fourth)), to=getattr(TensorProto, kind))
        yield g.op("Cast", narrow, to=TensorProto.FLOAT)
    coding = g.constant(RANDOM.uniform(0.01, 0.1, 67)), g.constant(RANDOM.integers(0, 255, 67), np.uint8)
    yield g.op("DequantizeLinear", g.op("QuantizeLinear", x, *coding), *coding)


def movement(g: Bundle) -> Iterator[str]:
    x = g.input(4, 37, 5, 66)
    yield g.op("Transpose", x, perm=(2, 0, 3, 1))
    yield g.op("Slice", x, g.sizes(30, 1), g.sizes(2, 60), g.sizes(1, 3), g.sizes(-3, 2))
    yield g.op("Concat", x, g.input(4, 37, 2, 66), x, axis=2)
    yield g.op("Gather", x, g.input(dtype=np.int32, values=RANDOM.integers(-37, 37, (3, 9))), axis=1)
    yield g.op("Expand", g.input(37, 1, 66), g.sizes(2, 37, 3, 66))
    yield g.op("Reshape", g.op("Relu", x), g.input(dtype=np.int64, values=[-1, 33]))
    for kind, axes in itertools.product(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"), ((1,), (3,), (1, 2, 3))):
        yield g.op(kind, x, g.sizes(*axes))
    yield g.op("ReduceMax", g.input(7, 300, dtype=np.int32), g.sizes(1))


def mixed(g: Bundle) -> Iterator[str]:
    """TopK runs on the CPU, between two stages on the GPU."""
    x = g.op("MatMul", g.input(9, 40), g.random(40, 50))
    yield g.op("Exp", g.op("Sub", g.ops(2, "TopK", x, g.sizes(5))[0], g.op("ReduceMax", x, g.sizes(1))))
    yield x


def rows(g: Bundle) -> Iterator[str]:
    for count, width in ((1, 1), (5, 33), (130, 768), (3000, 384), (700, 4100), (3, 50257)):
        x = g.input(count, width)
        yield g.op("LayerNormalization", g.op("Add", x, g.input(count, width)), g.random(width), g.random(width))
        yield g.op("Softmax", x)
    yield g.op("RMSNormalization", g.op("Add", g.input(6, 7, 96), g.input(6, 1, 96)), g.random(96))
    yield from g.ops(3, "DynamicQuantizeLinear", g.input(301, 1001))


def products(g: Bundle) -> Iterator[str]:
    sizes: tuple[tuple[int, int, int], ...] = (
        (1, 64, 16),
        (7, 45, 19),
        (128, 768, 768),
        (130, 3072, 776),
        (1500, 200, 1000),
        (4099, 768, 1536),
    )
    sizes += ((128, 3072, 768), (4200, 4096, 3080))
    for index, (count, depth, columns) in enumerate(sizes):
        y = g.op("Add", g.op("MatMul", g.input(count, depth), g.random(depth, columns)), g.random(columns))
        yield g.op("Add", g.op("Relu", y), g.input(count, columns)) if index % 2 else y
    yield g.op("MatMul", g.input(3, 1, 70, 33), g.input(4, 33, 41))


def integer_products(g: Bundle) -> Iterator[str]:
    for left, right in itertools.product((np.uint8, np.int8), repeat=2):
        zeros = g.constant(3, left), g.constant(RANDOM.integers(0, 99, 200), right)
        weights = g.constant(RANDOM.integers(0, 256, (300, 200)).astype(np.uint8).view(right), right)
        yield g.op("MatMulInteger", g.input(150, 300, dtype=left), weights, *zeros)
        operands = g.input(2, 3, 35, 50, dtype=left), g.input(3, 50, 21, dtype=right)
        yield g.op("MatMulInteger", *operands, zeros[0], g.constant(5, right))


def images(g: Bundle) -> Iterator[str]:
    x = g.op("Relu", g.op("Conv", g.input(2, 3, 61, 67), g.random(64, 3, 7, 7), strides=[2, 2], pads=[3] * 4))
    yield (x := g.op("MaxPool", x, kernel_shape=[2, 3], pads=[1] * 4))
    yield g.op("Add", g.op("Conv", x, g.random(64, 64, 1, 1), g.random(64)), x)
    yield g.op("Conv", x, g.random(96, 32, 3, 3), group=2, dilations=[2, 1], pads=[1, 0, 2, 1])
    yield g.op("Conv", x, g.random(64, 1, 3, 3), group=64, pads=[1] * 4)
    yield g.op("Conv", g.input(2, 20, 99), g.random(24, 20, 5), pads=[2, 2])
    yield from (g.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=flag) for flag in (0, 1))


def attentions(g: Bundle) -> Iterator[str]:
    def attend(batch: int, heads: tuple[int, int], queries: int, keys: int, width: int, *mask: str, **how: Any) -> str:
        k, v = (g.input(batch, heads[1], keys, width) for _ in range(2))
        return g.op("Attention", g.input(batch, heads[0], queries, width), k, v, *mask, **how)

    def shown(values: Any) -> str:
        return g.input(dtype=np.bool_, values=values)

    yield attend(1, (12, 12), 128, 128, 64)
    yield attend(2, (3, 3), 19, 23, 20)
    yield attend(9, (8, 2), 300, 300, 32, is_causal=1)
    yield attend(1, (2, 2), 700, 1000, 128)
    yield attend(1, (2, 1), 520, 520, 128, is_causal=1)
    yield attend(3, (4, 4), 70, 400, 64, shown(np.arange(400) >= np.reshape([0, 290, 400], (3, 1, 1, 1))))
    yield attend(1, (2, 2), 400, 400, 80, shown(abs(np.arange(400) - np.arange(400)[:, None]) < 40))
    yield attend(2, (2, 2), 33, 150, 256, g.input(1, 2, 33, 150), softcap=5.0)
    yield attend(1, (1, 1), 10, 12, 320)


def token_family(variant: str, dtype: type, count: int, width: int, folder: Path) -> tuple[Path, Feed]:
    graph = Graph(folder)
    feed, outputs = token_kernel(graph, variant, dtype, count, width)
    return graph.save(feed, outputs), feed


def encoder(sizes: dict[str, int], batch: int, length: int, folder: Path) -> tuple[Path, Feed]:
    feed = models.tokens(batch, length, masked=True)
    return models.encoder(folder, feed, **sizes), feed


def cases() -> Iterator[Case]:
    every = [[], ["--f16"], INT8, FP8]
    yield Case("bert", partial(encoder, models.BERT, 1, 128), [[], INT8])
    yield Case("bert batch", partial(encoder, models.BERT | {"layers": 2}, 33, 131), [*every, FP8_LAYERS])
    yield Case("minilm", partial(encoder, models.MINILM, 1, 77), [*every, ["--no-fuse"]])
    yield Case("minilm batch", partial(encoder, models.MINILM | {"layers": 2}, 32, 128), [INT8, FP8_LAYERS])
    yield Case("vit", models.vit, every)
    yield Case("decoder prefill", partial(models.decoder, length=150, past=0), [*every, INT4])
    yield Case("decoder step", partial(models.decoder, length=1, past=201), [[], INT8])
    for outputs in (elementwise, movement, mixed, rows, integer_products):
        yield Case(outputs.__name__, bundle(outputs), [[]])
    yield Case("products", bundle(products), [*every, INT4])
    yield Case("images", bundle(images), every)
    modes = [["--attention", mode] for mode in ("int8", "fp8", "fp8-block", "mxfp8", "hif8")]
    yield Case("attentions", bundle(attentions), [[], ["--f16"], *modes])
    variants = "plain smoothed silu-mul rms-pre rms-post layer two-branch two-branch-residual".split()
    sizes = itertools.cycle([(37, 768), (300, 8192), (5, 131), (2, 40000), (2000, 1000)])
    for (variant, dtype), size in zip(itertools.product(variants, (np.float32, np.float16)), sizes, strict=False):
        yield Case(f"{variant} {dtype.__name__}", partial(token_family, variant, dtype, *size), [[]])
