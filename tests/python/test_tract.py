"""Forms of the operators on tract that the ONNX suite leaves out. Each must match ONNX Runtime or be refused."""

import itertools

import numpy as np
import onnxruntime
import pytest
import qfuse
from onnx import helper
from onnx.reference import ReferenceEvaluator

RANDOM = np.random.default_rng(0)
MOST_FORMS = 150


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def forms(**choices):
    """A sample of the combinations of attributes. None leaves one out."""
    combinations = list(itertools.product(*choices.values()))
    for index in RANDOM.permutation(len(combinations))[:MOST_FORMS]:
        yield {name: value for name, value in zip(choices, combinations[index], strict=True) if value is not None}


def windows(rank, **choices):
    paddings = [[0] * 2 * rank, [1] * 2 * rank, [1] * rank + [0] * rank, "SAME_UPPER", "SAME_LOWER", "VALID"]
    sizes = {"kernel_shape": [[2] * rank, [3] * rank], "strides": [None, [2] * rank, [3] * rank]}
    for form in forms(pads=paddings, dilations=[None, [2] * rank], **sizes, **choices):
        if isinstance(form["pads"], str):
            form["auto_pad"] = form.pop("pads")
            # ONNX Runtime departs from the specification on these.
            if "dilations" in form or form.get("ceil_mode") or form.get("strides", [1]) > form["kernel_shape"]:
                continue
        yield form


def conv():
    for form in windows(3, group=[1, 2]):
        yield form, [floats(2, 4, 7, 6, 5), floats(6, 4 // form["group"], *form["kernel_shape"]), floats(6)], 1


def conv_integer():
    for form in windows(3):
        codes = [RANDOM.integers(0, 256, shape, np.uint8) for shape in [(1, 2, 7, 6, 5), (3, 2, *form["kernel_shape"])]]
        yield form, [*codes, np.array(9, np.uint8), np.array(130, np.uint8)], 1


def conv_transpose():
    for form in windows(2, group=[1, 2], output_padding=[None, [1, 1]], output_shape=[None, [10, 8], [11, 9]]):
        yield form, [floats(2, 4, 5, 4), floats(4, 3, *form["kernel_shape"]), floats(3 * form["group"])], 1


def average_pool():
    for form in windows(3, ceil_mode=[0, 1], count_include_pad=[0, 1]):
        yield form, [floats(2, 2, 7, 6, 5)], 1


def max_pool():
    for form in windows(3, ceil_mode=[0, 1], storage_order=[0, 1]):
        yield form, [floats(2, 2, 7, 6, 5)], 1 + int(RANDOM.integers(2))


def resize():
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    targets = [[np.float32([1, 1, 2, 2])], [np.float32([1, 1, 0.5, 1.5])], [None, np.int64([2, 2, 1, 11])]]
    roundings = [None, "floor", "ceil", "round_prefer_ceil"]
    for form in forms(
        mode=["nearest", "linear", "cubic"], coordinate_transformation_mode=transforms, nearest_mode=roundings
    ):
        for target in targets:
            yield form, [floats(2, 2, 8, 6), None, *target], 1


def grid_sample():
    paddings = ["zeros", "border", "reflection"]
    for form in forms(mode=["nearest", "linear", "cubic"], padding_mode=paddings, align_corners=[0, 1]):
        yield form, [floats(2, 3, 5, 4), floats(2, 3, 3, 2)], 1


def lrn():
    for form in forms(size=[1, 3, 5], alpha=[0.5], beta=[None, 0.5], bias=[None, 2.0]):
        yield form, [floats(2, 6, 3, 3)], 1


def recurrent(gates, states, **choices):
    for form in forms(direction=["forward", "reverse", "bidirectional"], hidden_size=[4], **choices):
        ways = 1 + (form["direction"] == "bidirectional")
        weights = [floats(5, 2, 3), floats(ways, 4 * gates, 3), floats(ways, 4 * gates, 4)]
        rest = [floats(ways, 8 * gates), None, *(floats(ways, 2, 4) for _ in range(states))]
        yield form, weights, 1
        yield form, weights + rest, 1 + states
        if states == 2:
            yield form, [*weights, *rest, floats(ways, 12)], 3


def dft():
    for form, width, length, axis in itertools.product(
        list(forms(inverse=[0, 1], onesided=[0, 1])), [1, 2], [None, 4, 9], [None, 1]
    ):
        yield form, [floats(2, 5, 6, width), *(None if x is None else np.array(x) for x in [length, axis])], 1


def stft():
    for form, window in itertools.product(list(forms(onesided=[None, 0, 1])), [None, floats(8)]):
        yield form, [floats(2, 30, 1), np.array(3), window, np.array(8)], 1


def top_k():
    for form in forms(axis=[None, 0, -2], largest=[0, 1]):
        for values in [floats(4, 5, 6), RANDOM.integers(-2, 2, (4, 5, 6)), RANDOM.integers(0, 3, (3, 3, 90)) * 1.0]:
            yield form, [values, np.array([3])], 2


def scatter_elements():
    for form in forms(axis=[0, -1], reduction=["none", "add", "mul", "max", "min"]):
        for dtype in [np.float32, np.int64]:
            data, updates = (10 * floats(4, 5)).astype(dtype), (10 * floats(2, 3)).astype(dtype)
            yield form, [data, np.int32([[0, -1, 2], [-1, 1, 1]]), updates], 1


def scatter_nd():
    for form in forms(reduction=["none", "add", "mul", "max", "min"]):
        yield form, [floats(4, 5, 2), np.array([[[0, -1]], [[-2, 3]]]), floats(2, 1, 2)], 1


def einsum():
    shapes = {"ii": [(3, 3)], "ii->i": [(3, 3)], "bii,bj->bij": [(2, 3, 3), (2, 4)], "ij,kj": [(2, 3), (4, 3)]}
    shapes |= {"ij,k->k": [(2, 3), (4,)]}
    shapes |= {"ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)], "...i,...i->...": [(2, 1, 3), (4, 3)]}
    for (equation, operands), dtype in itertools.product(shapes.items(), [np.float32, np.float64, np.int64]):
        yield {"equation": equation}, [(1000 * floats(*shape)).astype(dtype) for shape in operands], 1


def matmul():
    shapes = [[(3,), (2, 3, 4)], [(2, 1, 5, 3), (4, 3, 2)], [(2, 3), (3,)], [(3,), (3,)]]
    for operands in shapes:
        yield {}, [floats(*shape).astype(np.float64) for shape in operands], 1


def non_max_suppression():
    for form, least in itertools.product(list(forms(center_point_box=[0, 1])), [None, np.float32([0.3])]):
        yield form, [abs(floats(2, 12, 4)), floats(2, 3, 12), np.array([4]), np.float32([0.2]), least], 1


def non_zero():
    for values in [floats(3, 4).round(), np.zeros(3, np.int32), floats(2, 3, 2) > 0]:
        yield {}, [values], 1


CASES = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvInteger": conv_integer,
    "ConvTranspose": conv_transpose,
    "DFT": dft,
    "Einsum": einsum,
    "GRU": lambda: recurrent(3, 1, linear_before_reset=[0, 1]),
    "GridSample": grid_sample,
    "LRN": lrn,
    "LSTM": lambda: recurrent(4, 2),
    "MatMul": matmul,
    "MaxPool": max_pool,
    "NonMaxSuppression": non_max_suppression,
    "NonZero": non_zero,
    "RNN": lambda: recurrent(1, 1),
    "Resize": resize,
    "STFT": stft,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "TopK": top_k,
}


def agrees(got, want):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    tolerance = {4: 1e-4, 8: 1e-9}.get(want.itemsize)
    return np.allclose(got, want, tolerance, tolerance) if want.dtype.kind == "f" else np.array_equal(got, want)


@pytest.mark.parametrize("operator", CASES)
def test_a_form_matches_onnx_runtime_or_is_refused(save, operator):
    onnxruntime.set_default_logger_severity(4)
    # ONNX Runtime crashes on some forms of DFT.
    oracle = ReferenceEvaluator if operator == "DFT" else onnxruntime.InferenceSession
    matched, wrong = 0, []
    for index, (form, operands, results) in enumerate(CASES[operator]()):
        while operands[-1] is None:
            operands = operands[:-1]
        names = ["" if operand is None else f"x{at}" for at, operand in enumerate(operands)]
        feed = {name: operand for name, operand in zip(names, operands, strict=True) if name}
        node = helper.make_node(operator, names, [f"y{at}" for at in range(results)], **form)
        path = save([node], feed, opset=20, name=f"{index}.onnx")
        try:
            session = qfuse.InferenceSession(path, threads=1)
        except qfuse.Error:
            continue
        try:
            expected = oracle(str(path)).run(None, feed)
        except Exception:  # ONNX Runtime's errors share no other class.
            continue
        if all(map(agrees, session.run(None, feed), expected)):
            matched += 1
        else:
            wrong.append(form)
    assert wrong == []
    assert matched > index / 8


LARGE = np.uint64([[2**63 + 5], [7]]), np.uint64([2**64 - 1, 2**63 + 4, 3])
WIDE = np.float32([[-1e20], [7.5]]), np.float32([3, -0.7, 100])
UNSIGNED = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.floor_divide, "Mod": np.mod}
UNSIGNED |= {"Equal": np.equal, "Less": np.less, "Greater": np.greater, "Max": np.maximum, "Min": np.minimum}
PAIRS = [(name, function, LARGE) for name, function in UNSIGNED.items()] + [("Mod", np.mod, WIDE)]


@pytest.mark.parametrize("operator, function, operands", PAIRS)
def test_a_pair_is_exact_whichever_operand_is_smaller(save, operator, function, operands):
    for a, b in itertools.permutations(operands):
        path = save([helper.make_node(operator, ["a", "b"], ["y"])], {"a": a}, {"b": b})
        [got] = qfuse.InferenceSession(path).run(None, {"a": a})
        np.testing.assert_array_equal(got, function(a, b), strict=True)


def test_a_node_on_tract_follows_each_calls_shape_and_parameters(save):
    feed = {"x": floats(2, 9), "k": np.array([1])}
    session = qfuse.InferenceSession(save([helper.make_node("TopK", ["x", "k"], ["y", "at"])], feed, open_axes=1))
    for rows, count in [*itertools.product([1, 2, 3, 4], [1, 2, 5]), (1, 1)]:
        x = floats(rows, 9)
        np.testing.assert_array_equal(session.run(["y"], {"x": x, "k": np.array([count])})[0], -np.sort(-x)[:, :count])


def test_symbolic_sizes_pass_through_tract(save):
    node = helper.make_node("Resize", ["x", "", "scales"], ["y"])
    path = save([node], {"x": floats(1, 2, 3, 4)}, {"scales": np.float32([1, 1, 2, 2])}, open_axes=1)
    session = qfuse.InferenceSession(path)
    assert session.get_outputs()[0].shape == [session.get_inputs()[0].shape[0], 2, 6, 8]


def test_an_attribute_that_tract_would_ignore_is_refused(save):
    node = helper.make_node("RNN", ["x", "w", "r"], ["y"], "cell", hidden_size=2, clip=0.1)
    with pytest.raises(qfuse.Error, match=r"node 'cell' \(RNN\).*attribute 'clip' is not supported"):
        qfuse.InferenceSession(save([node], {"x": floats(3, 1, 2)}, {"w": floats(1, 2, 2), "r": floats(1, 2, 2)}))


def test_a_panic_in_tract_is_an_error_and_the_session_lives_on(save, capfd):
    feed = {"x": floats(3), "at": np.array([7]), "new": floats(1)}
    session = qfuse.InferenceSession(save([helper.make_node("ScatterElements", list(feed), ["y"], "put")], feed))
    with pytest.raises(qfuse.Error, match="'put'.*tract cannot run it"):
        session.run(None, feed)
    assert session.run(None, feed | {"at": np.array([1])})[0][1] == feed["new"][0]
    assert capfd.readouterr().err == ""
