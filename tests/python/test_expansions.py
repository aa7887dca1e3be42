"""Operators that are expanded natively, against ONNX Runtime, with sizes that only a call knows."""

import numpy as np
import onnxruntime
import pytest
import qfuse
from onnx import helper

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def case(operator, data, *parameters, opset=21, **attributes):
    """`data` have open sizes. `parameters` are tried both as constants and as inputs."""
    arrays = [None if parameter is None else np.asarray(parameter) for parameter in parameters]
    return pytest.param(operator, data, arrays, opset, attributes, id=operator)


X = floats(2, 5, 4)
PAST_THE_END = 2**63 - 1
CASES = [
    case("ArgMax", [X.round()], axis=1, select_last_index=1),
    case("ArgMin", [X.round()], axis=-1, keepdims=0),
    case("BitShift", [np.uint64([2**64 - 1, 2**63 + 9, 77, 2**63]), np.uint64([1, 63, 3, 0])], direction="RIGHT"),
    case("CenterCropPad", [X], [2, 7], axes=[1, 2]),
    case("CumSum", [RANDOM.integers(0, 2, (3, 37))], 1),
    case("CumSum", [X], -2, exclusive=1, reverse=1),
    case("CumSum", [floats(2, 0)], 1),
    case("DepthToSpace", [floats(2, 8, 3, 2)], blocksize=2, mode="CRD"),
    case("Einsum", [floats(2, 3, 5, 4), floats(2, 3, 6, 4)], equation="bhid,bhjd->bhij"),
    case("Einsum", [X, floats(4, 3, 2)], equation="bsd, dhk -> bhsk"),
    case("Einsum", [floats(2, 1, 3, 4), floats(1, 5, 4, 2)], equation="...ij,...jk"),
    case("Einsum", [floats(3), floats(4), floats(4, 2)], equation="i,j,jk->ki"),
    case("Elu", [X], alpha=0.5),
    case("GatherElements", [X, RANDOM.integers(-5, 5, (2, 7, 3))], axis=1),
    case("GatherND", [X], [[[4, -1], [0, 2]], [[1, 1], [-5, 3]]], batch_dims=1),
    case("GroupNormalization", [floats(2, 6, 3), floats(6), floats(6)], num_groups=3),
    case("Hardmax", [X.round()], opset=11),
    case("InstanceNormalization", [X, floats(5), floats(5)]),
    case("LogSoftmax", [100 * X], opset=11),
    case("Mish", [40 * X]),
    case("Mod", [np.int32([7, -7, 7, -7, 6]), np.int32([3, 3, -3, -3, -3])]),
    case("OneHot", [np.int64([[0, -1], [5, 2]])], 3, np.float32([2, 7]), axis=1),
    case("Pad", [X], [0, 2, -1, 1, -2, 3], np.float32(7)),
    case("Pad", [X], [3, 1, 2, 0], None, [-1, 1], mode="reflect"),
    case("Pad", [X], [0, 2, 1, 0, 3, 0], mode="wrap"),
    case("Range", [], np.float32(3), np.float32(-1), np.float32(-0.75)),
    case("ReduceLogSumExp", [100 * X], [0, -1], keepdims=0),
    case("ReduceMax", [np.zeros((2, 0), np.int32)], [1]),
    case("ReduceMean", [X], [2, 0], keepdims=0),
    case("ReduceProd", [X], [1]),
    case("ReverseSequence", [X], [3, 5], batch_axis=0, time_axis=1),
    case("Slice", [X], [-1, 1], [-PAST_THE_END, PAST_THE_END], [2, -2], [-2, 3]),
    case("Softplus", [100 * X]),
    case("Squeeze", [floats(1, 3, 1, 2)], [-2, 0]),
    case("Trilu", [X], -1, upper=0),
    case("Unsqueeze", [X], [-1, 1]),
]


@pytest.mark.parametrize("parameters_are_fed", [False, True], ids=["constant", "fed"])
@pytest.mark.parametrize("operator, data, parameters, opset, attributes", CASES)
def test_expansion(save, operator, data, parameters, opset, attributes, parameters_are_fed):
    data = {f"x{index}": array for index, array in enumerate(data)}
    names = ["" if array is None else f"p{index}" for index, array in enumerate(parameters)]
    given = {name: array for name, array in zip(names, parameters, strict=True) if name}
    feed, constants = (data | given, {}) if parameters_are_fed else (data, given)
    node = helper.make_node(operator, [*data, *names], ["y"], **attributes)
    path = save([node], feed, constants, opset, open_axes=dict.fromkeys(data, 9))
    [got], [want] = qfuse.InferenceSession(path).run(None, feed), onnxruntime.InferenceSession(path).run(None, feed)
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def test_masks_and_positions_keep_symbolic_sizes(save):
    nodes = [
        helper.make_node("CumSum", ["mask", "one"], ["positions"]),
        helper.make_node("Mod", ["positions", "three"], ["phases"]),
        helper.make_node("Trilu", ["phases"], ["triangle"]),
        helper.make_node("GatherElements", ["triangle", "mask"], ["picked"], axis=1),
        helper.make_node("Pad", ["picked", "pads"], ["y"]),
    ]
    constants = {"one": 1, "three": 3, "pads": [0, 0, 0, 2]}
    session = qfuse.InferenceSession(save(nodes, {"mask": np.ones((2, 4), np.int64)}, constants, open_axes=2))
    batch, length = session.get_outputs()[0].shape
    assert batch == "mask_axis0"
    assert "mask_axis1" in length


def test_an_assignment_to_constant_places(save):
    feed, places = {"x": X, "new": floats(2, 4)}, np.int64([[1, -1], [0, 2]])
    path = save([helper.make_node("ScatterND", ["x", "places", "new"], ["y"])], feed, {"places": places})
    want = X.copy()
    want[tuple(places.T)] = feed["new"]
    np.testing.assert_array_equal(qfuse.InferenceSession(path).run(None, feed)[0], want)


@pytest.mark.parametrize("operator, indices", [("GatherElements", [[[0, 5]]]), ("ReduceSum", [3])])
def test_an_index_out_of_range_fails_the_call(save, operator, indices):
    feed = {"x": X, "indices": np.int64(indices)}
    session = qfuse.InferenceSession(save([helper.make_node(operator, list(feed), ["y"], "reader")], feed))
    with pytest.raises(qfuse.Error, match="'reader'.*is outside"):
        session.run(None, feed)
