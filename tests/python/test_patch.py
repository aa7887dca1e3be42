import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import qfuse
from onnxruntime import InferenceSession, IOBinding
from test_session import ENCODER, FEED, decibels

(WANTED,) = InferenceSession(ENCODER).run(None, FEED)


@pytest.fixture
def patched():
    qfuse.patch_onnxruntime()
    yield
    qfuse.unpatch_onnxruntime()
    assert InferenceSession is onnxruntime.InferenceSession and InferenceSession.__module__.startswith("onnxruntime")


def test_it_takes_the_arguments_of_onnxruntime(patched):
    options, first = onnxruntime.SessionOptions(), onnxruntime.get_available_providers()[0]
    options.intra_op_num_threads = 1
    for session, path in [
        (InferenceSession(ENCODER, options, [first], [{}]), str(ENCODER)),
        (onnxruntime.InferenceSession(ENCODER.read_bytes(), sess_options=options, providers=[(first, {})]), None),
    ]:
        session.set_providers([first], provider_options=[{}])
        assert isinstance(session, qfuse.InferenceSession) and session._model_path == path
        assert list(session.get_provider_options()) == session.get_providers() == ["CPUExecutionProvider"]
        assert decibels(session.run(None, FEED, onnxruntime.RunOptions())[0], WANTED) > 110
        assert decibels(pickle.loads(pickle.dumps(session)).run(None, input_feed=FEED)[0], WANTED) > 110


def test_a_compiled_file_beside_the_model_is_used_unless_it_is_stale(patched, tmp_path, caplog):
    source = tmp_path / "model.onnx"
    onnx.save(onnx.load(ENCODER), source, save_as_external_data=True, location="weights")
    qfuse.compile(source, tmp_path / "model.qf", quantize="int8", calibration=FEED)
    wanted = qfuse.InferenceSession(tmp_path / "model.qf").run(None, FEED)
    np.testing.assert_array_equal(InferenceSession(source).run(None, FEED), wanted)
    assert "model.qf in place of model.onnx" in caplog.text
    (tmp_path / "weights").write_bytes(b"\1" + (tmp_path / "weights").read_bytes()[1:])
    with pytest.raises(qfuse.Error, match="model.qf is stale"):
        InferenceSession(source)


def test_bindings_fill_the_callers_memory():
    earlier = InferenceSession(ENCODER)
    qfuse.patch_onnxruntime()
    try:
        for session in (earlier, InferenceSession(ENCODER)):
            binding, ids, out = IOBinding(session), FEED["input_ids"], np.zeros_like(WANTED)
            binding.bind_input("input_ids", "cpu", 0, np.int64, ids.shape, ids.ctypes.data)
            binding.bind_ortvalue_input(
                "attention_mask", onnxruntime.OrtValue.ortvalue_from_numpy(FEED["attention_mask"])
            )
            binding.bind_output("hidden", "cpu", 0, np.float32, out.shape, out.ctypes.data)
            session.run_with_iobinding(binding)
            assert decibels(out, WANTED) > 110
            np.testing.assert_array_equal(binding.get_outputs()[0].numpy(), out)
        binding.bind_output("hidden", "cpu", 0, np.float32, (3, 21), out.ctypes.data)
        with pytest.raises(qfuse.Error, match="but is bound to"):
            session.run_with_iobinding(binding)
    finally:
        qfuse.unpatch_onnxruntime()


def runs_on_qfuse():
    return isinstance(InferenceSession(ENCODER), qfuse.InferenceSession)


@pytest.mark.parametrize("method", sorted({"spawn", "forkserver"} & set(multiprocessing.get_all_start_methods())))
def test_workers_are_patched_too(patched, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(runs_on_qfuse).result()
    qfuse.unpatch_onnxruntime()
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert not pool.submit(runs_on_qfuse).result()
