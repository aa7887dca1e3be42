"""Runs a model on ONNX Runtime for `bench`: a line of standard input is a request, and a line of output its reply."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path(__file__).parent
# Long enough for ONNX Runtime's threads to stop spinning, which would slow the next contender.
PAUSE_SECONDS = 0.3


def replies(model: str, batches: int, threads: int) -> Iterator[str]:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = [dict(np.load(FOLDER / f"{batch}.npz")) for batch in range(batches)]
    yield onnxruntime.__version__

    def timed_pass() -> int:
        start = time.perf_counter_ns()
        for feed in feeds:
            session.run(None, feed)
        return time.perf_counter_ns() - start

    for request, number in map(str.split, sys.stdin):
        if request == "turn":
            timed_pass()
            end, times = time.perf_counter_ns() + int(number), [timed_pass()]
            while time.perf_counter_ns() < end:
                times.append(timed_pass())
            time.sleep(PAUSE_SECONDS)
            yield " ".join(map(str, times))
        else:
            # They are read back in the order of their names.
            outputs = {f"{place:09}": array for place, array in enumerate(session.run(None, feeds[int(number)]))}
            np.savez(FOLDER / "outputs.npz", **outputs)
            yield "outputs.npz"


if __name__ == "__main__":
    # ONNX Runtime prints some of its complaints.
    out, sys.stdout = sys.stdout, sys.stderr
    try:
        for reply in replies(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])):
            print("ok", reply, file=out, flush=True)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        print("error", type(error).__name__ + ":", *str(error).split(), file=out, flush=True)
