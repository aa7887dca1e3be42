#!/usr/bin/env python3
"""Time the per-token and attention kernels, each as a small ONNX graph, beside ONNX Runtime and the memory's rate.

kernels.py [tokens] [attention] [long]
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import qfuse
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

THREADS = len(os.sched_getaffinity(0))
RANDOM = np.random.default_rng(0)
SIZE = 4096
Feed = dict[str, NDArray[Any]]


class Graph:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "model.onnx"
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, value: ArrayLike, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def save(self, feed: Feed, outputs: list[str], opset: int) -> Path:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "kernel", inputs, results, self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), self.path)
        return self.path


def median_ms(*calls: Callable[[], object]) -> list[float]:
    """The calls take turns, and each has its lowest median of three rounds."""

    def turn(call: Callable[[], object]) -> float:
        time.sleep(0.1)  # lets the other engine's threads stop spinning
        times: list[float] = []
        while len(times) < 5 or sum(times) < 0.15:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return 1e3 * float(np.median(times))

    return [float(ms) for ms in np.min([[turn(call) for call in calls] for _ in range(3)], axis=0)]


def ours(path: Path, feed: Feed, **options: Any) -> Callable[[], object]:
    session = qfuse.InferenceSession(path, **options)
    return lambda: session.run(None, feed)


def theirs(path: Path, feed: Feed) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, feed)


def token_kernel(graph: Graph, variant: str, dtype: type) -> tuple[Feed, list[str]]:
    narrow = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    feed: Feed = {"x": RANDOM.normal(size=(SIZE, 2 * SIZE if variant == "silu-mul" else SIZE)).astype(dtype)}

    def row() -> str:
        return graph.constant(RANDOM.uniform(0.5, 2, SIZE))

    def wide(x: str) -> str:
        return graph.op("Cast", x, to=TensorProto.FLOAT)

    def codes(y: str) -> list[str]:
        u = wide(y) if variant == "plain" else graph.op("Mul", wide(y), row())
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
        bounds = ([0], [SIZE]), ([SIZE], [2 * SIZE])
        gates, values = (
            graph.op("Slice", "x", *(graph.constant(at, np.int64) for at in (*pair, [1]))) for pair in bounds
        )
        silu = graph.op("Mul", gates := wide(gates), graph.op("Sigmoid", gates))
        return feed, codes(graph.op("Mul", graph.op("Cast", silu, to=narrow), values))
    if variant == "two-branch":
        return feed, codes(norm("x")) + codes(norm("x"))
    feed["residual"] = RANDOM.normal(size=(SIZE, SIZE)).astype(dtype)
    y = norm(h := graph.op("Add", "x", "residual"))
    return feed, [*codes(y), *(codes(norm(h)) if "two" in variant else []), y if "post" in variant else h]


def tokens(folder: Path) -> None:
    source, target = np.ones((2, THREADS, (128 << 20) // THREADS), np.uint8)
    with ThreadPoolExecutor(THREADS) as pool:
        print(f"{'per-token kernel':28} {'ms':>6} {'GB/s':>6} {'of a copy':>10} {'ONNX Runtime':>13}")
        for dtype in (np.float32, np.float16):
            for variant in "plain smoothed silu-mul rms-pre rms-post layer two-branch two-branch-residual".split():
                graph = Graph(folder)
                feed, outputs = token_kernel(graph, variant, dtype)
                path = graph.save(feed, outputs, 23)
                session = qfuse.InferenceSession(path)
                moved = sum(array.nbytes for array in [*feed.values(), *session.run(None, feed)])
                ms, peer, copy = median_ms(
                    ours(path, feed), theirs(path, feed), lambda: list(pool.map(np.copyto, target, source))
                )
                share = moved / ms / (2 * source.nbytes / copy)
                name = f"{variant} {dtype.__name__}"
                print(f"{name:28} {ms:6.2f} {moved / ms / 1e6:6.1f} {share:10.0%} {peer / ms:12.1f}x")


def attention_graph(folder: Path, feed: Feed, int8: bool = False, order: tuple[int, ...] = (0, 1, 2, 3)) -> Path:
    graph = Graph(folder)

    def coded(x: str, scale: float, dtype: type) -> str:
        coding = graph.constant(scale), graph.constant(0, dtype)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *coding), *coding) if int8 else x

    q, k, v = (graph.op("Transpose", coded(name, 0.04, np.int8), perm=order) for name in "qkv")
    scores = graph.op("MatMul", q, graph.op("Transpose", k, perm=[0, 1, 3, 2]))
    weights = graph.op("Softmax", graph.op("Mul", scores, graph.constant(feed["q"].shape[-1] ** -0.5)))
    return graph.save(
        feed, [graph.op("Transpose", graph.op("MatMul", coded(weights, 1 / 2550, np.uint8), v), perm=order)], 17
    )


def operands(*shape: int) -> Feed:
    return {name: RANDOM.standard_normal(shape, np.float32) for name in "qkv"}


def attention(folder: Path) -> None:
    path = attention_graph(folder, feed := operands(1, 8, 1024, 64), int8=True)
    ms, peer = median_ms(ours(path, feed), theirs(path, feed))
    print(f"int8 QDQ attention (1,8,1024,64): {ms:.2f} ms, {peer / ms:.1f}x ONNX Runtime")
    path = attention_graph(folder, feed := operands(1, 8, 1024, 128))
    np.savez(folder / "batch.npz", allow_pickle=False, **feed)
    modes = ["float", "int8", "fp8", "fp8-block", "mxfp8", "hif8"]
    times = median_ms(
        *(ours(path, feed, attention=mode, calibration=folder if mode == "fp8" else None) for mode in modes)
    )
    for mode, ms in zip(modes, times, strict=True):
        print(f"{mode} attention (1,8,1024,128): {ms:.2f} ms, {times[0] / ms:.2f}x float")


def long(folder: Path) -> None:
    """Block FP8 and HiFloat8 on 57,600 tokens, with 64 rows checked against the definition."""

    def e4m3(x: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(x.astype(ml_dtypes.float8_e4m3fn), np.float32)

    def hifloat8(x: NDArray[Any]) -> NDArray[Any]:
        exponent = np.maximum(np.frexp(x)[1] - 1, -22)
        step = np.exp2(exponent - sum(np.abs(exponent) < limit for limit in (4, 8, 16)), dtype=np.float32)
        return np.asarray(np.sign(x) * np.floor(np.abs(x) / step + 0.5) * step)

    path = attention_graph(folder, feed := operands(1, 57_600, 5, 128), order=(0, 2, 1, 3))
    rows, results = RANDOM.choice(57_600, 64, replace=False), {}
    for mode in ("fp8-block", "hif8"):
        start = time.perf_counter()
        results[mode] = qfuse.InferenceSession(path, attention=mode).run(None, feed)[0][0, rows]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{mode} attention (1,57600,5,128): {time.perf_counter() - start:.1f} s, peak memory {peak:.2f} GiB")
    for mode, nearest, top, blocks in (
        ("fp8-block", e4m3, 448, (128, 256, 256)),
        ("hif8", hifloat8, 15, (128, 256, 512)),
    ):
        worst = 0.0
        for head in range(5):
            decoded = []
            for name, block in zip("qkv", blocks, strict=True):
                parts = np.split(feed[name][0, :, head], range(block, 57_600, block))
                factors = [np.float32(top) / (np.abs(part).max() + np.float32(1e-8)) for part in parts]
                decoded.append(np.concatenate([nearest(part * g) / g for part, g in zip(parts, factors, strict=True)]))
            scores = decoded[0][rows] @ decoded[1].T * np.float32(128**-0.5)
            weights = nearest(np.exp(scores - scores.max(1, keepdims=True)))
            wanted = weights @ decoded[2] / weights.sum(1, keepdims=True)
            worst = max(worst, np.abs(results[mode][:, head] - wanted).max() / np.abs(wanted).max())
        print(f"{mode}: 64 rows differ from the definition by at most {worst:.1e} of the largest value")
        assert worst < 1e-2


if __name__ == "__main__":
    parts = {"long": long, "attention": attention, "tokens": tokens}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all")
    chosen = parser.parse_args().parts
    for name in chosen or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
