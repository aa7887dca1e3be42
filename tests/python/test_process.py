"""Sessions and compiling among threads, signals and other processes."""

import multiprocessing
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import qfuse
from test_session import ENCODER, FEED


def test_a_pickle_needs_neither_the_file_nor_the_calibration_data(tmp_path):
    (copy := tmp_path / "model.onnx").write_bytes(ENCODER.read_bytes())
    session = qfuse.InferenceSession(copy, quantize="int8", calibration=iter([FEED]), threads=1)
    copy.unlink()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(session)).run(None, FEED), session.run(None, FEED))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads as Linux lists them")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_on_threads_of_its_own_and_compiles():
    options = {"quantize": "int8", "calibration": [FEED], "threads": 2}
    session = qfuse.InferenceSession(ENCODER, **options)
    wanted, threads = session.run(None, FEED), qfuse.bench(ENCODER, FEED, threads=2).threads

    def child():
        np.testing.assert_array_equal(session.run(None, FEED), wanted)
        assert len(os.listdir("/proc/self/task")) >= threads
        np.testing.assert_array_equal(qfuse.InferenceSession(ENCODER, **options).run(None, FEED), wanted)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_ctrl_c_stops_compiling_and_writes_nothing(tmp_path):
    dropped = threading.Event()

    def endless():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                yield FEED
        finally:
            dropped.set()

    class Data:
        def __iter__(self):
            return endless()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        qfuse.compile(ENCODER, tmp_path / "model.qf", quantize="int8", calibration=Data())
    signal.signal(signal.SIGINT, before)
    # The module gives up its references when it is next called.
    assert any(qfuse.report(ENCODER) and dropped.wait(0.1) for _ in range(600))
    assert not list(tmp_path.iterdir())
