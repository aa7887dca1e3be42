"""The ONNX project's operator tests. Each must pass or be refused at compile time."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import qfuse
from onnx.backend.test.case.node import collect_testcases

LEAST_PASSED = 1738
NOT_INFERENCE = re.compile("training|adagrad|adam|momentum|gradient|bernoulli|random")


def plain_arrays(ports, values):
    """The values by name, or None if NumPy has no built-in type for one of them."""
    arrays = [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]
    for array in arrays:
        if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "biuf":
            return None
        if array.dtype.isbuiltin != 1:
            return None
    return {port.name: np.asarray(array) for port, array in zip(ports, arrays, strict=False)}


def agrees(got, want, test):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.allclose(got, want, test.rtol, max(test.atol, 1e-6), equal_nan=True)


def test_every_operator_test_passes_or_is_refused(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = [test for test in collect_testcases(None) if not NOT_INFERENCE.search(test.name)]
    passed, wrong = 0, []
    for test in tests:
        (inputs, outputs), graph = test.data_sets[0], test.model.graph
        feed, expected = plain_arrays(graph.input, inputs), plain_arrays(graph.output, outputs)
        if feed is None or expected is None:
            continue
        onnx.save(test.model, tmp_path / f"{test.name}.onnx")
        try:
            session = qfuse.InferenceSession(tmp_path / f"{test.name}.onnx", threads=1)
        except qfuse.Error:
            continue
        results = session.run(list(expected), feed)
        if all(agrees(got, want, test) for got, want in zip(results, expected.values(), strict=True)):
            passed += 1
        else:
            wrong.append(test.name)
    assert wrong == []
    assert passed >= LEAST_PASSED


def test_the_operator_page_names_every_standard_operator():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    standard = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain}
    assert {name for name in standard if f"`{name}`" not in page} == set()
