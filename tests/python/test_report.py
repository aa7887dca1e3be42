"""Plants reasons for missed fusions in one small block, and finds them with `report`, `diff` and `require_fused`."""

import re
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import qfuse
from conftest import make_model
from onnx import helper
from test_session import ENCODER, FEED

WIDTH = 16
RANDOM = np.random.default_rng(0)
NUMBERS = {"scale": 0.25, "epsilon": 1e-5, "mild": -1e4, "half": 0.5, "one": 1, "root": 2**0.5, "other": 1.5}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {"last": [-1], "tokens": [1]}
CONSTANTS |= {name: RANDOM.standard_normal((WIDTH, WIDTH), np.float32) for name in ("wq", "wk", "wv")}
INPUTS = {
    "x": RANDOM.standard_normal((2, 5, WIDTH), np.float32),
    "temperature": np.float32([0.3]),
    "shown": np.ones((2, 5, 5), bool),
    "weights": CONSTANTS["wv"],
}
# Attention, a norm and a GELU. Each result has its operator and operands, and its node is named after it.
BLOCK = {
    "q": "MatMul x wq",
    "k": "MatMul x wk",
    "v": "MatMul x wv",
    "keys": "Transpose k",
    "scores": "MatMul q keys",
    "scaled": "Mul scores scale",
    "masked": "Identity scaled",
    "probabilities": "Softmax masked",
    "kept": "Identity probabilities",
    "mixed": "MatMul kept v",
    "squares": "Mul mixed mixed",
    "mean": "ReduceMean squares last",
    "guarded": "Add mean epsilon",
    "deviation": "Sqrt guarded",
    "divisor": "Identity deviation",
    "normal": "Div mixed divisor",
    "argument": "Div normal root",
    "curve": "Erf argument",
    "gate": "Add curve one",
    "gated": "Mul normal gate",
    "y": "Mul gated half",
}
# The changes to the block, the outputs that it gains, and the one miss that follows.
PLANTED = [
    ({}, ["probabilities"], "attention", "'node_probabilities' is also the graph output 'probabilities'"),
    ({"peak": "ReduceMax scores"}, ["peak"], "attention", "'node_scores' is also read by 'node_peak'"),
    ({"scaled": "Mul scores temperature"}, [], "attention", "the scale 'temperature' is not one constant"),
    ({"masked": "Where shown scaled mild"}, [], "attention", "'node_masked' hides scores by setting them to -10000"),
    ({"masked": "Relu scaled"}, [], "attention", "the relu 'node_masked' changes the scores"),
    ({"kept": "Mul probabilities temperature"}, [], "attention", "the mul 'node_kept' stands between"),
    ({"mean": "ReduceMean squares tokens"}, [], "rms-norm", "its mean is not over the last axis"),
    ({"guarded": "Add mean temperature"}, [], "rms-norm", "its epsilon 'temperature' is not one constant"),
    ({"guarded": "Identity mean", "divisor": "Add deviation epsilon"}, [], "rms-norm", "no epsilon is added under"),
    ({"argument": "Div normal other"}, [], "gelu", "its constants are not those of GELU"),
    ({"gated": "Mul mixed gate"}, [], "gelu", "'node_curve' is not used as in"),
    ({"v": "MatMul x weights"}, [], "linear", "its weights 'weights' are a graph input"),
]


def export(path, changes=None, outputs=(), prefix="node_", axis="batch", producer="", opset=21):
    nodes = []
    for result, line in (BLOCK | (changes or {})).items():
        operator, *operands = line.split()
        attributes = {"perm": [0, 2, 1]} if operator == "Transpose" else {}
        nodes.append(helper.make_node(operator, operands, [result], prefix + result, **attributes))
    feed = {name: array for name, array in INPUTS.items() if any(name in node.input for node in nodes)}
    model = make_model(nodes, feed, CONSTANTS, opset, ["y", *outputs])
    if "shown" not in feed:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = axis
    model.producer_name = producer
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(("changes", "outputs", "rule", "reason"), PLANTED)
def test_a_planted_reason_is_explained(tmp_path, changes, outputs, rule, reason):
    report = qfuse.report(export(tmp_path / "model.onnx", changes, outputs))
    (miss,) = report.not_fused
    assert miss.rule == rule and miss.reason.startswith(reason) and miss.reason in str(report)


def test_a_softmax_that_weighs_no_values_is_no_missed_attention(tmp_path):
    model = export(tmp_path / "model.onnx", {"classes": "Softmax y"}, ["classes"])
    assert qfuse.report(model, require_fused=["attention", "norm", "gelu"]).not_fused == []


def test_a_broken_fusion_fails_the_build_and_keeps_the_old_output(tmp_path):
    target = tmp_path / "model.qf"
    qfuse.compile(export(tmp_path / "old.onnx"), target, require_fused="attention")
    built, broken = target.read_bytes(), export(tmp_path / "new.onnx", outputs=["probabilities"])
    with pytest.raises(qfuse.Error, match="attention is required to fuse, but 'node_probabilities' is also"):
        qfuse.compile(broken, target, require_fused="attention")
    assert target.read_bytes() == built

    qfuse.compile(broken, target, require_fused="norm")
    with pytest.raises(qfuse.Error, match="model.qf: attention is required to fuse"):
        qfuse.InferenceSession(target, require_fused="attention")
    with pytest.raises(qfuse.Error, match="attention is required to fuse, but none was found"):
        qfuse.report(export(tmp_path / "none.onnx", {"mixed": "Identity v"}), require_fused="attention")


def test_diff_finds_a_regression_among_other_names(tmp_path):
    both = {"guarded": "Add mean temperature"}
    old = export(tmp_path / "old.onnx", both, producer="script", opset=18)
    same = export(tmp_path / "same.onnx", both, prefix="it's ", axis="s0")
    new = export(tmp_path / "new.onnx", both, ["probabilities"], "n/", "s0", "dynamo")

    diff = qfuse.diff(old, same, dims={"batch": 3})
    assert diff.newly_missed == diff.no_longer_missed == [] and not any(port.changed for port in diff.ports)
    assert all(kind.old.count == kind.new.count for kind in diff.kernels) and "being f32[3,5,16]." in diff.note

    diff = qfuse.diff(old, new)
    assert [(side.exporter, side.opset) for side in (diff.old, diff.new)] == [("script", 18), ("dynamo", 21)]
    assert [(port.name, port.old) for port in diff.ports if port.changed] == [("probabilities", None)]
    kinds = {kind.op: kind for kind in diff.kernels}
    assert [(kinds[op].old.count, kinds[op].new.count) for op in ("attention", "softmax")] == [(1, 0), (0, 1)]
    assert kinds["attention"].old.ms > 0 and kinds["attention"].new.ms is None
    (miss,) = diff.newly_missed
    assert (miss.old, miss.new) == (0, 1) and "'n/probabilities' is also the graph output" in str(diff)
    assert [miss.rule for miss in qfuse.diff(new, old).no_longer_missed] == ["attention"]


def test_bytes_saved_are_those_of_the_values_inside(tmp_path):
    report = qfuse.report(export(tmp_path / "model.onnx"), [{"x": INPUTS["x"]}] * 3)
    saved = {kernel.op: kernel.bytes_saved for kernel in report.kernels}
    tokens = 3 * 2 * 5
    # The transposed keys and three sets of scores; the squares and three numbers a token; four steps of the GELU.
    assert saved["attention"] == 4 * tokens * (WIDTH + 3 * 5)
    assert saved["norm"] == 4 * tokens * (WIDTH + 3)
    assert saved["gelu"] == 4 * tokens * 4 * WIDTH


def test_each_kernel_has_its_time_and_each_quantized_one_its_error(tmp_path):
    qfuse.compile(ENCODER, tmp_path / "model.qf", quantize="int8", calibration=FEED)
    report = qfuse.report(tmp_path / "model.qf", FEED, reference=ENCODER)
    verified = qfuse.verify(tmp_path / "model.qf", FEED, reference=ENCODER)
    layers = [kernel for kernel in report.kernels if kernel.family == "product"]
    assert len(layers) == 12 and all(kernel.median_ms > 0 and 20 < kernel.snr_db < 100 for kernel in layers)
    worst = min(report.kernels, key=lambda kernel: getattr(kernel, "snr_db", np.inf))
    assert (worst.nodes, worst.snr_db) == (verified.layers[0].nodes, verified.layers[0].snr_db)
    assert report.measured.snr == [["hidden", verified.outputs[0].snr_db]]
    with pytest.raises(qfuse.Error, match="model.qf was not compiled from .*other.onnx"):
        qfuse.report(tmp_path / "model.qf", reference=export(tmp_path / "other.onnx"))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("compiled", [False, True])
def test_the_page_folds_layers_and_needs_no_other_file(tmp_path, compiled):
    qfuse.compile(ENCODER, tmp_path / "model.qf")
    report = qfuse.report(tmp_path / "model.qf" if compiled else ENCODER, html=tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    page = Page(text)
    assert "× 3" in page.text and text.count(">attention</text>") == text.count(">softmax</text>") == 1
    assert all(name in page.text for kernel in report.kernels for name in kernel.nodes)
    assert all(link.startswith(("#", "data:")) for link in page.links) and not re.search(r"url\(|@import", text)


def test_the_bodies_of_a_branch_are_drawn(save, tmp_path):
    def body(operator):
        output = helper.make_tensor_value_info(operator, onnx.TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(operator, ["x"], [operator])], operator, [], [output])

    branch = helper.make_node("If", ["which"], ["y"], then_branch=body("Tanh"), else_branch=body("Softmax"))
    qfuse.report(save([branch], {"which": np.array(True), "x": INPUTS["x"]}), html=tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert text.count("A body of") == text.count(">tanh</text>") == text.count(">softmax</text>") == 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_shows_names_as_text(tmp_path):
    name = "</script><b>\"'></title></svg><img src=x>{{ 1 }}"
    model = export(tmp_path / "<b>.onnx", outputs=["probabilities"], prefix=name, axis=name)
    qfuse.report(model, html=tmp_path / "page.html")
    # Cut off from the network and the desktop, which the browser would call on its own account.
    browser = "unshare --net --map-root-user chromium --headless --no-sandbox --enable-logging=stderr --dump-dom"
    alone = {"PATH": "/usr/bin:/bin", "HOME": tmp_path}
    alone |= {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SESSION", "SYSTEM")}
    shown = subprocess.run([*browser.split(), tmp_path / "page.html"], env=alone, capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    page = Page(shown.stdout)
    assert f"'{name}probabilities' is also" in page.text and not {"b", "img", "script"} & set(page.tags)
    # The page's policy forbids every request, and the browser logs any that it blocks.
    assert "svg" in page.tags and "CONSOLE" not in shown.stderr


def test_bench_draws_a_folder_of_inputs_against_onnxruntime(tmp_path):
    for batch in range(2):
        np.savez(tmp_path / f"{batch}.npz", **FEED)
    bench = qfuse.bench(ENCODER, tmp_path, against="onnxruntime", chart=tmp_path / "chart.svg")
    baseline, unfused, fused = bench.variants
    assert bench.batches == 2 and baseline.name.startswith("onnxruntime 1.") and baseline.speed_up == 1
    assert fused.speed_up == pytest.approx(baseline.median_ms / fused.median_ms) and 90 < unfused.snr_db < 200
    labels = [text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()]
    assert {baseline.name, "unfused f32", f"{fused.median_ms:.2f} ms, {fused.speed_up:.2f}×"} <= set(labels)


def test_bench_pairs_many_outputs_with_those_of_onnxruntime(save):
    names = [f"y{place}" for place in range(12)]
    nodes = [helper.make_node("Add", [source, "x"], [result]) for source, result in pairwise(["x", *names])]
    bench = qfuse.bench(save(nodes, {"x": INPUTS["x"]}, outputs=names), against="onnxruntime")
    assert all(variant.snr_db is None or variant.snr_db > 110 for variant in bench.variants)


def test_diff_calibrates_both_exports_on_one_generator():
    diff = qfuse.diff(ENCODER, ENCODER, FEED, quantize="int8", calibration=iter([FEED]))
    assert all(kind.old.count == kind.new.count for kind in diff.kernels)
    assert any(kind.precision == "int8" for kind in diff.kernels)


def test_bench_passes_on_what_onnxruntime_refuses(save):
    model = save([helper.make_node("Erf", ["x"], ["y"])], {"x": np.float64([1])})
    with pytest.raises(qfuse.Error, match="ONNX Runtime failed: .*Erf"):
        qfuse.bench(model, against="onnxruntime")
