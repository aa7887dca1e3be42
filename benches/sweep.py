"""Time a text model at many batch sizes and lengths, with no padding, in qfuse and in some peers.

    python benches/sweep.py --zoo ZOO [--engines E,E] MODEL

Prints the fastest peer's time over qfuse's for each shape. The engines take turns, and a time is the lowest seen.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
from engines import Feed, Runner, feeds, loader, prepare

ROUNDS = 2
TURN_SECONDS = 0.03
# Long enough for the threads of the engine before to stop spinning.
PAUSE_SECONDS = 0.05


def lowest_time(run: Runner, feed: Feed) -> float:
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument("--engines", default="qfuse-int8,openvino-int8,ort-int8", help="ours first")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 5, 16, 64])
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 2, 3, 7, 17, 33, 64, 127, 255, 512])
    parser.add_argument("model")
    args = parser.parse_args()
    folder = args.zoo / args.model
    (folder / "peers").mkdir(exist_ok=True)
    engines = args.engines.split(",")
    files = [prepare(engine, folder, fresh=engine.startswith("qfuse")) for engine in engines]
    runners = [loader(engine, file, args.threads)() for engine, file in zip(engines, files, strict=True)]
    sample = next(iter(feeds(folder / "calibration").values()))
    real = {name: array[sample["attention_mask"] == 1] for name, array in sample.items()}
    print("batch \\ length", *(f"{length:5}" for length in args.lengths))
    for batch in args.batches:
        ratios = []
        for length in args.lengths:
            feed = {name: np.resize(tokens, (batch, length)) for name, tokens in real.items()}
            times = np.min([[lowest_time(run, feed) for run in runners] for _ in range(ROUNDS)], axis=0)
            ratios.append(times[1:].min() / times[0])
        print(f"{batch:14}", *(f"{ratio:5.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
