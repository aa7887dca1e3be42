"""Runs each case on the CPU and on the GPU, and compares."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from graphs import Feed
from numpy.typing import NDArray

from .cases import cases

TARGETS = "cuda", "cuda-portable"
# Decibels against the CPU's float result. Codes may land on either side of a rounding boundary.
LEAST_FLOAT, LEAST_F16, LEAST_CODES = 95.0, 50.0, 55.0
# A quantized run may be this much further from the float result than the CPU's run of the same file.
MOST_LOSS = 1.5


@dataclass
class Qfuse:
    binary: Path
    scratch: Path

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def __call__(self, *arguments: str | Path, under: tuple[str, ...] = ()) -> str:
        done = subprocess.run([*under, self.binary, *arguments], capture_output=True, text=True, timeout=300)
        if done.returncode:
            raise RuntimeError((done.stderr + done.stdout).strip()[:1500])
        return done.stdout

    def run(self, model: Path, inputs: Path, *options: str, under: tuple[str, ...] = ()) -> Feed:
        output = self.folder() / "out.npz"
        self("run", model, "-i", inputs, "-o", output, *options, under=under)
        return dict(np.load(output))


def decibels(got: NDArray[Any], wanted: NDArray[Any]) -> float:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return -np.inf
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    signal, noise = np.sum(wanted[np.isfinite(wanted)] ** 2), np.sum((got[differs] - wanted[differs]) ** 2)
    return float(np.nan_to_num(10 * np.log10(signal / noise), nan=-np.inf)) if differs.any() else np.inf


def compare(qfuse: Qfuse, model: Path, inputs: Path, mode: list[str], under: tuple[str, ...]) -> tuple[bool, str]:
    """Whether every target passes, and the output that is nearest to failing on each."""
    exact = qfuse.run(model, inputs, "--threads", "2")
    least = {
        name: LEAST_FLOAT if array.dtype.itemsize > 2 else LEAST_CODES if array.dtype != np.bool_ else np.inf
        for name, array in exact.items()
    }
    least |= {name: np.inf for name, array in exact.items() if array.dtype in (np.int32, np.int64)}
    if mode == ["--f16"]:
        least = dict.fromkeys(exact, LEAST_F16)
    elif "--quantize" in mode or "--attention" in mode:
        compiled, calibration = qfuse.folder() / "model.qf", ["--calibration", str(inputs.parent)]
        qfuse(
            "compile", model, "-o", compiled, "--threads", "2", *mode, *calibration * (mode == ["--attention", "fp8"])
        )
        model, mode, on_cpu = compiled, [], qfuse.run(compiled, inputs, "--threads", "2")
        least = {name: min(LEAST_FLOAT, decibels(on_cpu[name], exact[name]) - MOST_LOSS) for name in exact}
    passes, notes = True, []
    for target in TARGETS:
        got = qfuse.run(model, inputs, "--target", target, "--threads", "2", *mode, under=under)
        measured = {name: decibels(got[name], exact[name]) for name in exact}
        failed = [name for name in exact if measured[name] < least[name]]
        nearest = min(exact, key=lambda name: measured[name] - min(least[name], 1e3))
        notes += [f"{target} {name} {min(measured[name], 999):.1f}/{least[name]:.1f}" for name in failed or [nearest]]
        passes &= not failed
    return passes, ", ".join(notes)


def run(qfuse: Qfuse, match: str, sanitizes: bool) -> int:
    """Gives the number of failures."""
    under = ("compute-sanitizer", "--error-exitcode", "1", "--print-limit", "2") if sanitizes else ()

    def attempt(model: Path, inputs: Path, mode: list[str]) -> tuple[bool, str]:
        try:
            return compare(qfuse, model, inputs, mode, under)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            return False, str(error)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = {}
        for case in (case for case in cases() if match in case.name):
            model, feed = case.build(qfuse.folder())
            np.savez(inputs := qfuse.folder() / "in.npz", allow_pickle=False, **feed)
            for mode in case.modes:
                jobs[" ".join([case.name, *mode])] = pool.submit(attempt, model, inputs, mode)
        print("Decibels against the CPU's float result, over the least that passes:")
        for name, job in jobs.items():
            print(f"{'ok    ' if job.result()[0] else 'FAILED'} {name}: {job.result()[1]}", flush=True)
    failures = sum(not job.result()[0] for job in jobs.values())
    print(f"{len(jobs) - failures} passed and {failures} failed{' under compute-sanitizer' if sanitizes else ''}")
    return failures if jobs else 1
