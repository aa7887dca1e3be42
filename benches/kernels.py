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
import onnxruntime
import qfuse
from graphs import RANDOM, Feed, Graph, attention_graph, token_kernel
from numpy.typing import NDArray

THREADS = len(os.sched_getaffinity(0))
SIZE = 4096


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


def tokens(folder: Path) -> None:
    source, target = np.ones((2, THREADS, (128 << 20) // THREADS), np.uint8)
    with ThreadPoolExecutor(THREADS) as pool:
        print(f"{'per-token kernel':28} {'ms':>6} {'GB/s':>6} {'of a copy':>10} {'ONNX Runtime':>13}")
        for dtype in (np.float32, np.float16):
            for variant in "plain smoothed silu-mul rms-pre rms-post layer two-branch two-branch-residual".split():
                graph = Graph(folder)
                feed, outputs = token_kernel(graph, variant, dtype, SIZE, SIZE)
                path = graph.save(feed, outputs, 23)
                session = qfuse.InferenceSession(path)
                moved = sum(array.nbytes for array in [*feed.values(), *session.run(None, feed)])
                ms, peer, copy = median_ms(
                    ours(path, feed), theirs(path, feed), lambda: list(pool.map(np.copyto, target, source))
                )
                share = moved / ms / (2 * source.nbytes / copy)
                name = f"{variant} {dtype.__name__}"
                print(f"{name:28} {ms:6.2f} {moved / ms / 1e6:6.1f} {share:10.0%} {peer / ms:12.1f}x")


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
