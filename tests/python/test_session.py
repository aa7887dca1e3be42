import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import qfuse
from conftest import make_model
from onnx import helper

ENCODER = Path(__file__).parents[2] / "models" / "encoder.onnx"
RANDOM = np.random.default_rng(0)
FEED = {"input_ids": RANDOM.integers(256, size=(3, 21)), "attention_mask": np.tri(3, 21, 15, np.int64)}
X = {"x": RANDOM.normal(size=(4, 32)).astype(np.float32)}


def decibels(got, wanted):
    return 10 * np.log10(np.square(wanted).sum() / np.square(got - wanted).sum())


def test_compiled_encoders_agree_with_onnxruntime(tmp_path):
    (wanted,) = onnxruntime.InferenceSession(ENCODER).run(None, FEED)
    np.savez(tmp_path / "batch.npz", **FEED)
    np.savez_compressed(tmp_path / "other.npz", **{name: np.asfortranarray(x, ">i8") for name, x in FEED.items()})
    for options, least in [({}, 110), ({"quantize": "int8", "calibration": tmp_path}, 33)]:
        qfuse.compile(ENCODER, tmp_path / "model.qf", **options)
        (got,) = qfuse.InferenceSession(str(tmp_path / "model.qf"), threads=2).run(["hidden"], FEED)
        assert decibels(got, wanted) > least


def test_ports_are_described_as_in_onnxruntime():
    ours, theirs = qfuse.InferenceSession(ENCODER), onnxruntime.InferenceSession(ENCODER)
    for side in ("get_inputs", "get_outputs"):
        ports = [[(port.name, port.shape, port.type) for port in getattr(each, side)()] for each in (ours, theirs)]
        assert ports[0] == ports[1]


@pytest.mark.parametrize(
    "layout", [np.asfortranarray, np.ndarray.tolist, lambda x: x.astype(">i8"), lambda x: x[:, ::-1].copy()[:, ::-1]]
)
def test_any_layout_of_an_input_gives_the_same_result(layout):
    session = qfuse.InferenceSession(ENCODER)
    changed = {name: layout(array) for name, array in FEED.items()}
    np.testing.assert_array_equal(session.run(None, changed), session.run(None, FEED))


def test_refusals_are_exceptions_that_name_the_cause():
    session = qfuse.InferenceSession(ENCODER)
    with pytest.raises(qfuse.Error, match="'input_ids': it has type double, but the model takes int64"):
        session.run(None, FEED | {"input_ids": np.zeros((3, 21))})
    with pytest.raises(qfuse.Error, match="'input_ids'.*not supported"):
        session.run(None, FEED | {"input_ids": np.array([["a"]])})
    with pytest.raises(ValueError, match="quantize is 'int3'"):
        qfuse.InferenceSession(ENCODER, quantize="int3")
    with pytest.raises(TypeError, match="thread"):
        qfuse.InferenceSession(ENCODER, thread=1)


def test_unsupported_operators_are_listed_at_once(save):
    nodes = [helper.make_node("First", ["x"], ["a"], "one"), helper.make_node("Second", ["a"], ["y"], domain="ours")]
    with pytest.raises(qfuse.Error, match=r"First \(node 'one'\), ours.Second"):
        qfuse.InferenceSession(save(nodes, X))


def test_an_unknown_attribute_is_refused(save):
    with pytest.raises(qfuse.Error, match="attribute 'leak' is not supported"):
        qfuse.InferenceSession(save([helper.make_node("Relu", ["x"], ["y"], leak=0.5)], X))


def test_an_output_that_is_kept_leaves_room_for_larger_values_of_unknown_size(tmp_path):
    nodes = [helper.make_node("Neg", ["x"], ["a"]), helper.make_node("Relu", ["a"], ["b"])]
    feed = {"x": -np.ones(1 << 14, np.float32)}
    model = make_model([*nodes, helper.make_node("Cast", ["b"], ["y"], to=onnx.TensorProto.FLOAT16)], feed)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "model.onnx")
    session = qfuse.InferenceSession(tmp_path / "model.onnx", no_fuse=True)
    np.testing.assert_array_equal([session.run(None, feed)[0] for _ in range(3)], 1)


def test_nodes_out_of_order(save):
    nodes = [helper.make_node("Neg", ["a"], ["y"]), helper.make_node("Relu", ["x"], ["a"])]
    (got,) = qfuse.InferenceSession(save(nodes, X, outputs=["y"])).run(None, X)
    np.testing.assert_array_equal(got, -np.maximum(X["x"], 0))


@pytest.mark.parametrize("condition", [True, False])
def test_branches_capture_values_and_survive_a_qf(save, tmp_path, condition):
    def body(node):
        return helper.make_graph([node], "body", [], [helper.make_empty_tensor_value_info(node.output[0])])

    then, otherwise = helper.make_node("MatMul", ["a", "w"], ["t"]), helper.make_node("Neg", ["x"], ["e"])
    nodes = [
        helper.make_node("Relu", ["x"], ["a"]),
        helper.make_node("If", ["c"], ["y"], then_branch=body(then), else_branch=body(otherwise)),
    ]
    feed, weights = X | {"c": np.array(condition)}, RANDOM.normal(size=(32, 5)).astype(np.float32)
    qfuse.compile(save(nodes, feed, {"w": weights}, open_axes=1), tmp_path / "model.qf")
    (got,) = qfuse.InferenceSession(tmp_path / "model.qf").run(None, feed)
    np.testing.assert_allclose(got, np.maximum(X["x"], 0) @ weights if condition else -X["x"], atol=1e-5)


def test_results_stay_whole_and_writable_while_later_calls_reuse_memory():
    session = qfuse.InferenceSession(ENCODER)
    feeds = [{name: np.tile(array, (9, 1)) for name, array in FEED.items()} for _ in range(4)]
    for shift, feed in enumerate(feeds):
        feed["input_ids"] = (feed["input_ids"] + shift) % 256
    wanted = [session.run(None, feed)[0].copy() for feed in feeds]
    kept = [session.run(None, feed)[0] for feed in feeds]
    del session
    for got, expected in zip(kept, wanted, strict=True):
        got += 1
        np.testing.assert_array_equal(got, expected + 1)


def test_padded_rows_are_exact_unless_skipped(tmp_path):
    feed = {"input_ids": np.arange(24).reshape(2, 12), "attention_mask": (np.arange(12) < [[12], [5]]).astype(np.int64)}
    real = feed["attention_mask"] == 1
    (exact,) = qfuse.InferenceSession(ENCODER).run(["hidden"], feed)
    qfuse.compile(ENCODER, tmp_path / "model.qf", skip_padding=True)
    (skipped,) = qfuse.InferenceSession(tmp_path / "model.qf").run(["hidden"], feed)
    (kept,) = qfuse.InferenceSession(tmp_path / "model.qf", keep_padding=True).run(["hidden"], feed)
    assert exact[~real].all() and not skipped[~real].any() and np.array_equal(kept, exact)
    np.testing.assert_allclose(skipped[real], exact[real], atol=1e-5)
    with pytest.raises(ValueError, match="exclude each other"):
        qfuse.InferenceSession(ENCODER, skip_padding=True, keep_padding=True)


def test_other_widths_of_number_are_converted_or_refused(save):
    feed = {"x": np.float32([0.1, 2]), "n": np.int32([1, 2])}
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Neg", ["n"], ["m"])]
    session = qfuse.InferenceSession(save(nodes, feed, outputs=["y", "m"]))
    for x, n in [(np.array([0.1, 2]), np.int64([1, 2])), ([0.1, 2], [1.0, 2])]:
        np.testing.assert_array_equal(session.run(None, {"x": x, "n": n}), [-feed["x"], -feed["n"]])
    for n in (np.int64([1, 2**31]), [1, 2.5]):
        with pytest.raises(qfuse.Error, match="input 'n': .*, at position 1, does not fit int32"):
            session.run(None, feed | {"n": n})


def test_results_are_objects():
    report = qfuse.report(ENCODER)
    assert [kernel.op for kernel in report.kernels].count("attention") == report.rules["attention"] == 3
    assert "ONNX nodes" in str(report) and qfuse.InferenceSession(ENCODER).report().rules == report.rules
    assert qfuse.bench(ENCODER, dims={"sequence": 3}).inputs[0] == "input_ids i64[1,3]"
    verified = qfuse.verify(ENCODER, [FEED, FEED], quantize="int8", calibration=FEED)
    assert verified.batches == 2 and 30 < verified.outputs[0].snr_db < 60


def test_the_cuda_target_finds_nvrtc_in_its_wheel():
    if not list(metadata.distributions(name="nvidia-cuda-nvrtc")):
        pytest.skip("the wheel is not installed")
    program = f"""
import contextlib, ctypes, os, qfuse
with contextlib.suppress(qfuse.Error):
    qfuse.InferenceSession({str(ENCODER)!r}, target="cuda")
ctypes.CDLL("libnvrtc.so.13", os.RTLD_NOLOAD)
"""
    subprocess.run([sys.executable, "-c", program], env={}, check=True)
