"""Loops, scans and a model's own functions, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import qfuse

HEADER = '<ir_version: 10, opset_import: ["" : 21, "own" : 1]>'
FUNCTION = '<domain: "own", opset_import: ["" : 21, "own" : 1]>'
X = np.arange(-5, 7, dtype=np.float32).reshape(3, 4) / 4

MODELS = {
    "carried shape grows": """
        main (float[N, 4] x, int64 turns) => (float[?, 4] y, int64[?] sizes) {
            y, sizes = Loop (turns, "", x) <
            body = turn (int64 i, bool go, float[?, 4] a) => (bool on, float[?, 4] b, int64 n) {
                on = Identity (go)
                b = Concat <axis = 0> (a, x)
                n = Size (b)
            }>
        }""",
    "fixed shape changes": """
        main (float[3, 4] x, int64 turns) => (float[?, ?] y) {
            y = Loop (turns, "", x) <
            body = turn (int64 i, bool go, float[?, ?] a) => (bool on, float[?, ?] b) {
                on = Identity (go)
                b = Transpose (a)
            }>
        }""",
    "condition ends it": """
        main (float[N, 4] x, int64 turns) => (float[N, 4] y, float[?, N, 4] all) {
            start = Constant <value = bool {1}> ()
            y, all = Loop ("", start, x) <
            body = turn (int64 i, bool go, float[N, 4] a) => (bool on, float[N, 4] b, float[N, 4] c) {
                on = Less (i, turns)
                b = Add (a, x)
                c = Atan (b)
            }>
        }""",
    "scan along other axes and backwards": """
        main (float[N, 4] x, int64 turns) => (float[N] y, float[N, 4] all) {
            last = Constant <value_ints = [1]> ()
            first = ReduceMax <keepdims = 0> (x, last)
            y, all = Scan (first, x) <
                num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                scan_output_axes = [1], scan_output_directions = [1],
                body = turn (float[N] a, float[N] column) => (float[N] b, float[N] c) {
                    b = Sub (column, a)
                    c = Relu (b)
                }>
        }""",
    "functions with defaults, nested and in a branch": f"""
        main (float[N, 4] x, int64 turns) => (float[N, 4] y) {{
            a = own.Twice (x)
            many = Cast <to = 9> (turns)
            y = own.Either <steep = 3.0> (a, many)
        }}
        {FUNCTION} Leak <slope: float = 0.25> (x) => (y) {{ y = LeakyRelu <alpha: float = @slope> (x) }}
        {FUNCTION} Twice (x) => (y) {{
            a = own.Leak (x)
            y = own.Leak <slope = 0.5> (a)
        }}
        {FUNCTION} Either <steep> (x, c) => (y) {{
            y = If (c) <
                then_branch = yes () => (float[?, 4] a) {{ a = own.Leak <slope: float = @steep> (x) }},
                else_branch = no () => (float[?, 4] b) {{ b = Neg (x) }}>
        }}""",
}


def written(folder, text):
    onnx.save(onnx.parser.parse_model(HEADER + text), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("name", MODELS)
def test_nested_graphs_match_onnx_runtime(tmp_path, name):
    path = written(tmp_path, MODELS[name])
    qfuse.compile(path, tmp_path / "model.qf")
    ours, theirs = qfuse.InferenceSession(tmp_path / "model.qf"), onnxruntime.InferenceSession(path)
    for turns in [3, 0, 2]:
        feed = {"x": X, "turns": np.array(turns)}
        for got, want in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    "call, body, message",
    [
        ("y = own.F (x)", "own.F (x)", "'F' calls itself"),
        ("y = own.F <gain = 2.0> (x)", "Neg (x)", "no attribute 'gain'"),
        ("[outer] y = own.F (x)", "Det (x)", r"Det \(node 'outer/Det_0'\)"),
    ],
)
def test_a_bad_function_is_refused(tmp_path, call, body, message):
    text = f"main (float[2] x) => (float[2] y) {{ {call} }} {FUNCTION} F (x) => (y) {{ y = {body} }}"
    with pytest.raises(qfuse.Error, match=message):
        qfuse.InferenceSession(written(tmp_path, text))
