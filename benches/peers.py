"""Time and score qfuse beside ONNX Runtime and OpenVINO on the models that models/zoo.py wrote.

    python benches/peers.py --zoo ZOO [--engines E,E] [--threads N] [--json FILE] [MODEL ...]

Every engine gets the same ONNX file and the same calls, so decoders pass their cache in and out.
Each peer runs in each of its usual precisions. Every measurement is
a process of its own, the engines take turns, and a time is the lowest of the rounds' medians.
Quality is measured on the eval batches, which no quantizer sees: the signal-to-noise ratio of
the first output against ONNX Runtime's f32 result, and the task's score where there is one.
Peers' quantized files and scores are kept under ZOO/MODEL/peers; qfuse is compiled afresh.
The run ends with the table of speeds in docs/performance.md.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from engines import FLOAT, OURS, REDUCED, USABLE_DB, Feed, Runner, feeds, loader, prepare


def rows_of(output: np.ndarray, feed: Feed) -> np.ndarray:
    """The output as rows, without those of padding tokens."""
    if output.ndim == 3 and "attention_mask" in feed:
        return np.asarray(output[feed["attention_mask"].astype(bool)])
    return output.reshape(-1, output.shape[-1]).copy()


def task_score(task: dict[str, Any], rows: np.ndarray, reference: np.ndarray, batches: list[Feed]) -> float | None:
    if task["score"] == "accuracy":
        return 100 * float((rows.argmax(1) == task["labels"]).mean())
    if task["score"] == "agreement":
        return 100 * float((rows.argmax(1) == reference.argmax(1)).mean())
    if task["score"] == "spearman":
        from scipy.stats import spearmanr

        return 100 * float(spearmanr((rows[::2] * rows[1::2]).sum(1), task["labels"]).statistic)
    if task["score"] == "perplexity":
        from scipy.special import log_softmax

        pairs = zip(np.split(rows, len(batches)), (batch["input_ids"][0, 1:] for batch in batches), strict=False)
        return float(np.exp(-np.mean([log_softmax(logits[:-1], 1)[np.arange(len(ids)), ids] for logits, ids in pairs])))
    return None


def decibels(got: np.ndarray, want: np.ndarray, centred: bool) -> float:
    if centred:  # a softmax ignores a row's mean
        got, want = got - got.mean(1, keepdims=True), want - want.mean(1, keepdims=True)
    noise = np.maximum(np.square(got - want).mean(dtype=np.float64), 1e-20)
    return 10 * float(np.log10(np.square(want).mean(dtype=np.float64) / noise))


def quality(engine: str, folder: Path, threads: int) -> dict[str, Any]:
    batches, task = list(feeds(folder / "eval").values()), json.loads((folder / "task.json").read_text())

    def runner(name: str) -> Runner:
        return loader(name, prepare(name, folder, fresh=name.startswith("qfuse")), threads)()

    def outputs(run: Runner) -> np.ndarray:
        return np.concatenate([rows_of(run(batch)[0], batch) for batch in batches])

    kept, run, logits = folder / "peers" / "reference.npy", runner(engine), task["score"] == "perplexity"
    if not kept.exists():
        np.save(kept, outputs(runner("ort-f32")))
    rows, reference = outputs(run), np.load(kept)
    result = {
        "db": decibels(rows, reference, logits),
        "score": task_score(task, rows, reference, batches),
        "f32_score": task_score(task, reference, reference, batches),
    }
    if engine.startswith("qfuse"):  # what is timed must be right too, in every output
        exact = runner("ort-f32")
        pairs = [
            (index, got.reshape(-1, got.shape[-1]), want.reshape(-1, want.shape[-1]))
            for feed in feeds(folder / "cases").values()
            for index, (got, want) in enumerate(zip(run(feed), exact(feed), strict=True))
        ]
        result["timed_db"] = float(np.min([decibels(got, want, logits and index == 0) for index, got, want in pairs]))
    return result


def peak_mib() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def timing(engine: str, folder: Path, threads: int) -> dict[str, Any]:
    cases, load = feeds(folder / "cases"), loader(engine, prepare(engine, folder), threads)
    before, start = peak_mib(), time.perf_counter()
    run = load()
    result: dict[str, Any] = {"load_ms": 1e3 * (time.perf_counter() - start), "ms": {}}
    for name, feed in cases.items():
        run(feed), run(feed)
        times: list[float] = []
        while len(times) < 3 or sum(times) < 0.6:
            start = time.perf_counter()
            run(feed)
            times.append(time.perf_counter() - start)
        result["ms"][name] = 1e3 * float(np.median(times))
    return result | {"mib": peak_mib() - before}


def in_process(step: str, engine: str, folder: Path, threads: int) -> dict[str, Any]:
    command = [sys.executable, __file__, "--zoo", str(folder.parent), "--threads", str(threads), "--engines", engine]
    done = subprocess.run([*command, "--step", step, folder.name], capture_output=True, text=True, check=False)
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:160]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def measure(folder: Path, engines: list[str], threads: int, rounds: int) -> dict[str, dict[str, Any]]:
    (folder / "peers").mkdir(exist_ok=True)
    results = {}
    for engine in engines:
        kept = folder / "peers" / f"{engine}.json"
        if engine.startswith("qfuse") or not kept.exists() or "error" in json.loads(kept.read_text()):
            kept.write_text(json.dumps(in_process("quality", engine, folder, threads)))
        results[engine] = json.loads(kept.read_text())
    for _ in range(rounds):
        for engine, best in results.items():
            if "error" not in best:
                now = in_process("timing", engine, folder, threads)
                lowest = {case: min(ms, best.get("ms", {}).get(case, ms)) for case, ms in now.get("ms", {}).items()}
                best |= now | {"ms": lowest}
    return results


def is_rival(name: str, peer: dict[str, Any], ours: str) -> bool:
    """f32 is held against f32 alone."""
    return name in (FLOAT if ours == "qfuse-f32" else FLOAT + REDUCED) and "ms" in peer and peer["db"] >= USABLE_DB


def speedups(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    """The fastest usable peer's time over qfuse's, by case."""
    ratios = {}
    for engine, ours in results.items():
        rivals = [peer["ms"] for name, peer in results.items() if is_rival(name, peer, engine)]
        if engine.startswith("qfuse") and ours.get("ms") and rivals:
            ratios[engine] = {case: min(rival[case] for rival in rivals) / ms for case, ms in ours["ms"].items()}
    return ratios


def show(model: str, results: dict[str, dict[str, Any]]) -> None:
    print(f"\n{model}")
    for engine, row in results.items():
        if "error" in row:
            print(f"  {engine:16} failed: {row['error']}")
            continue
        score = "" if row["score"] is None else f"score {row['score']:7.2f}"
        cost = f"load {row['load_ms']:5.0f} ms {row['mib']:5.0f} MiB" if "mib" in row else ""
        times = "  ".join(f"{case} {ms:7.2f} ms" for case, ms in row.get("ms", {}).items())
        print(f"  {engine:16} {row['db']:6.1f} dB {score:13}  {cost}  {times}", flush=True)
    for engine, ratios in speedups(results).items():
        print(
            f"  {engine} against the fastest usable peer:",
            "  ".join(f"{case} {ratio:.2f}x" for case, ratio in ratios.items()),
        )


def table(report: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "| Model | Case | qfuse int8, ms | Fastest usable peer | ms | Ratio | Ratio in f32 |\n" + "|---" * 7 + "|"
    for model, entry in report.items():
        peers = {name: row["ms"] for name, row in entry["engines"].items() if is_rival(name, row, "qfuse-int8")}
        for case, ratio in entry["speedups"].get("qfuse-int8", {}).items():
            ms, peer = min((times[case], name) for name, times in peers.items())
            exact = entry["speedups"].get("qfuse-f32", {}).get(case, np.nan)
            yield f"| {model} | {case} | {ms / ratio:.3g} | {peer} | {ms:.3g} | {ratio:.2f} | {exact:.2f} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument(
        "--engines", default=",".join(FLOAT + REDUCED + OURS), help="default: %(default)s; also qfuse-int4"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="0 measures quality alone")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--step", choices=("quality", "timing"), help=argparse.SUPPRESS)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    args = parser.parse_args()
    if args.step:
        step = {"quality": quality, "timing": timing}[args.step]
        print("\n" + json.dumps(step(args.engines, args.zoo / args.models[0], args.threads)))
        return 0
    report = {}
    for model in args.models or sorted(path.parent.name for path in args.zoo.glob("*/task.json")):
        results = measure(args.zoo / model, args.engines.split(","), args.threads, args.rounds)
        show(model, results)
        report[model] = {"engines": results, "speedups": speedups(results)}
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))
    print("", *table(report), sep="\n")
    return int(any("error" in entry["engines"].get(ours, {}) for entry in report.values() for ours in OURS))


if __name__ == "__main__":
    sys.exit(main())
