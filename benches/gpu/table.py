"""Times whole encoders, attention and the per-token kernels beside PyTorch."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from graphs import Graph, attention_graph, token_kernel

from . import models
from .cases import FP8_LAYERS, INT8
from .check import Qfuse

TOKENS, WIDTH = 16384, 8192
Arguments = tuple[str | int, ...]


@dataclass
class Row:
    name: str
    # The arguments of baseline.py.
    baseline: Arguments
    dims: dict[str, int]
    # The least speed-up, or with `moved` the least share of the copy rate.
    target: float
    # The only launch that counts, where that is not the whole call.
    launch: str | None = None
    moved: int | None = None


def groups(qfuse: Qfuse, match: str) -> Iterator[tuple[Path, list[str], list[Row]]]:
    """Each model with the options to compile it and its rows."""
    shapes = [(1, 128, 2.0), (32, 128, 1.7), (64, 512, 1.7)]
    encoders = ("BERT-base", models.BERT, 3), ("MiniLM-L6", models.MINILM, 2)
    for (name, sizes, count), (precision, mode) in itertools.product(encoders, [("int8", INT8), ("FP8", FP8_LAYERS)]):
        rows = [
            Row(
                f"{name} {batch}x{length}, {precision}",
                ("encoder", *sizes.values(), batch, length),
                {"batch": batch, "sequence": length},
                target,
            )
            for batch, length, target in shapes[:count]
        ]
        if rows := [row for row in rows if match in row.name]:
            model = models.encoder(qfuse.folder(), models.tokens(1, 1, masked=False), **sizes)
            yield model, mode, rows
    for shape, target in ((8, 12, 512, 64), 1.3), ((2, 16, 4096, 128), 1.7), ((1, 5, 57600, 128), 1.7):
        if match in (row := Row(f"Attention {shape}", ("attention", *shape), {}, target, "hopper_attention")).name:
            model = attention_graph(qfuse.folder(), {name: np.empty(shape, np.float16) for name in "qkv"})
            yield model, ["--attention", "fp8-block"], [row]
    for name, variant, target, each in (
        ("Residual RMSNorm", "rms-pre", 0.95, 7),
        ("Residual LayerNorm", "layer", 0.92, 7),
        ("SiLU-and-mul", "silu-mul", 0.92, 5),
    ):
        row = Row(f"{name} to int8", (variant, TOKENS, WIDTH), {"tokens": TOKENS}, target, moved=each * TOKENS * WIDTH)
        if match in row.name:
            graph = Graph(qfuse.folder())
            yield (
                graph.save(*token_kernel(graph, variant, np.float16, 1, WIDTH, smoothed=False), axes=("tokens",)),
                [],
                [row],
            )


class Baseline:
    """A process that compiles one baseline at once, and times it only when asked."""

    def __init__(self, arguments: Arguments) -> None:
        command = [sys.executable, str(Path(__file__).with_name("baseline.py")), *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def wait(self) -> None:
        assert self.process.stdout and self.process.stdout.readline(), "a baseline failed"

    @cached_property
    def microseconds(self) -> float:
        return float(self.process.communicate("\n")[0])


def show(qfuse: Qfuse, match: str, has_baseline: bool) -> None:
    work = list(groups(qfuse, match))
    copy = "copy", 1 << 30
    wanted = {copy, *(row.baseline for _, _, rows in work for row in rows)}
    baselines = {arguments: Baseline(arguments) for arguments in wanted if has_baseline}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda group: qfuse("compile", group[0], "-o", group[0].with_suffix(".qf"), *group[1]), work))
    for baseline in baselines.values():
        baseline.wait()
    copy_rate = 2 * copy[1] / baselines[copy].microseconds if has_baseline else np.nan
    print(f"\nA copy moves {copy_rate / 1e3:.0f} GB/s. Times are in µs.\n")
    print("| Work | qfuse, device | qfuse, end to end | PyTorch | Result | Target | Launches |\n" + "|---" * 7 + "|")
    for model, row in ((model, row) for model, _, rows in work for row in rows):
        dims = [f"--dim={name}={size}" for name, size in row.dims.items()]
        timed = json.loads(qfuse("bench", model.with_suffix(".qf"), "--target", "cuda", "--format", "json", *dims))
        variant = timed["variants"][0]
        launches: dict[str, float] = {}
        for name, ms in (launch for kernel in variant["kernels"] for launch in kernel["launches"]):
            launches[name] = launches.get(name, 0) + 1e3 * ms
        ours = launches.get(row.launch or "", 1e3 * variant["device_ms"])
        theirs = baselines[row.baseline].microseconds if has_baseline else np.nan
        result, style = (row.moved / ours / copy_rate, "{:.1%} of a copy") if row.moved else (theirs / ours, "{:.2f}x")
        times = [f"{us:,.1f}" for us in (ours, 1e3 * variant["median_ms"], theirs)]
        verdict = style.format(result) + (", SHORT" if result < row.target else "")
        shares = ", ".join(f"{name} {us:,.1f}" for name, us in launches.items())
        print("|", " | ".join([row.name, *times, verdict, style.format(row.target), shares]), "|", flush=True)
