"""Models that reach for other files or for all the memory, and compiles that cannot finish."""

import resource
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import qfuse
from conftest import make_model
from onnx import TensorProto, helper
from test_session import ENCODER, FEED

X = {"x": np.float32([1, -2])}


def with_external_data(folder):
    folder.mkdir(parents=True)
    onnx.save(onnx.load(ENCODER), folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


@pytest.mark.parametrize("linked", [["weights"], ["weights", "model.onnx"]])
def test_the_links_of_a_hugging_face_cache_are_followed(tmp_path, linked):
    model = with_external_data(tmp_path / "snapshots" / "main" / "onnx")
    (tmp_path / "blobs").mkdir()
    for name in linked:
        model.with_name(name).rename(tmp_path / "blobs" / name[::-1])
        model.with_name(name).symlink_to(f"../../../blobs/{name[::-1]}")
    got, wanted = (qfuse.InferenceSession(path).run(None, FEED) for path in (model, ENCODER))
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("location", ["../private", "{}/private", "link", "up/private"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    path = with_external_data(tmp_path / "download")
    path.with_name("weights").rename(tmp_path / "private")
    with pytest.raises(qfuse.Error, match="download/weights: No such file"):
        qfuse.InferenceSession(path)

    path.with_name("link").symlink_to("../private")
    path.with_name("up").symlink_to("..")
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location.format(tmp_path) if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(qfuse.Error, match="outside the model's folder"):
        qfuse.InferenceSession(path)


def nested_branches(depth):
    nodes = [helper.make_node("Neg", ["x"], ["y0"], "innermost")]
    for level in range(depth):
        output = [helper.make_empty_tensor_value_info(f"y{level}")]
        otherwise = helper.make_graph([helper.make_node("Abs", ["x"], [f"y{level}"])], "else", [], output)
        branches = {"then_branch": helper.make_graph(nodes, "then", [], output), "else_branch": otherwise}
        nodes = [helper.make_node("If", ["flag"], [f"y{level + 1}"], **branches)]
    return make_model(nodes, X | {"flag": np.array(True)})


def weights_larger_than_their_file():
    model = make_model([helper.make_node("Add", ["x", "w"], ["y"])], X, {"w": np.float32([[1, 2]])})
    model.graph.initializer[0].dims[0] = 1 << 36
    return model


def a_constant_that_doubles():
    nodes = [helper.make_node("Concat", [f"c{step}"] * 2, [f"c{step + 1}"], axis=0) for step in range(40)]
    return make_model(nodes, {}, {"c0": np.ones(8, np.uint8)})


def functions_that_double():
    def calls(level):
        return [helper.make_node(f"F{level}", [source], [result], domain="own") for source, result in ("xh", "hy")]

    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    bodies = [[helper.make_node("Neg", ["x"], ["y"])], *map(calls, range(40))]
    model = make_model(calls(40), X)
    model.functions.extend(
        helper.make_function("own", f"F{at}", "x", "y", own, opsets) for at, own in enumerate(bodies)
    )
    return model


def an_input_larger_than_any_memory():
    model = make_model([helper.make_node("Neg", ["x"], ["y"])], X)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [1 << 40] * 2))
    return model


def compile_under(limit, size, source, target, prelude="pass"):
    """The exit status and the message of a compile in a process of its own, with one of its resources limited."""
    program = f"import qfuse, signal, sys; {prelude}; qfuse.compile(*sys.argv[1:], threads=1)"
    done = subprocess.run(
        [sys.executable, "-B", "-c", program, source, target],
        preexec_fn=lambda: [
            resource.setrlimit(*cap) for cap in [(limit, (size, size)), (resource.RLIMIT_CORE, (0, 0))]
        ],
        env={"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested_branches(17), "nested deeper than the limit of 16"),
        (weights_larger_than_their_file, "takes 549755813888 bytes, but it has 8"),
        (a_constant_that_doubles, "folding the model's constants would make more than the limit"),
        (functions_that_double, "functions expand past the limit"),
        (an_input_larger_than_any_memory, "input 'x': f32[1099511627776,1099511627776] is too large"),
    ],
)
def test_a_small_file_cannot_take_all_the_memory(tmp_path, make, message):
    (tmp_path / "model.onnx").write_bytes(make().SerializeToString())
    status, text = compile_under(resource.RLIMIT_AS, 4 << 30, tmp_path / "model.onnx", tmp_path / "model.qf")
    assert status == 1 and message in text


def test_the_deepest_nesting_allowed_survives_a_qf(tmp_path):
    onnx.save(nested_branches(16), tmp_path / "model.onnx")
    options = {"quantize": "int8", "keep_float": ["innermost"], "calibration": X | {"flag": np.array(True)}}
    qfuse.compile(tmp_path / "model.onnx", tmp_path / "model.qf", **options)
    (got,) = qfuse.InferenceSession(tmp_path / "model.qf").run(None, options["calibration"])
    np.testing.assert_array_equal(got, -X["x"])


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_compile_that_stops_while_writing_leaves_the_old_output(tmp_path, is_killed):
    (tmp_path / "model.qf").write_text("old")
    # Past the limit on a file's size a write fails, as on a full disk, or this signal kills the process.
    prelude = f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if is_killed else 'SIG_IGN'})"
    status, text = compile_under(resource.RLIMIT_FSIZE, 1 << 16, ENCODER, tmp_path / "model.qf", prelude)
    assert (tmp_path / "model.qf").read_text() == "old"
    assert status == (-signal.SIGXFSZ if is_killed else 1) and is_killed != ("cannot write" in text)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".partial"] * is_killed + [".qf"]
