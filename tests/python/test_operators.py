"""Each imported operator against ONNX Runtime, with fixed and with open shapes."""

import numpy as np
import onnxruntime
import pytest
import qfuse
from onnx import TensorProto, helper, numpy_helper

RANDOM = np.random.default_rng(0)


class Const:
    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def f(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def codes(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def case(operator, *inputs, opset=21, outputs=1, **attributes):
    return pytest.param(operator, inputs, opset, outputs, attributes, id=f"{operator}-{opset}")


X, INTS = f(2, 3, 20), RANDOM.integers(-9, 9, (2, 3, 20))
Q, KV = f(2, 4, 5, 8), [f(2, 2, 7, 8), f(2, 2, 7, 6)]
CASES = [
    *(case(name, X) for name in "Abs Ceil Cos Erf Exp Floor Gelu IsNaN Neg Reciprocal Relu Round".split()),
    *(case(name, X) for name in "Sigmoid Sin Tanh Identity Dropout Shape Size Softmax Transpose".split()),
    *(case(name, np.abs(X)) for name in ("Log", "Sqrt")),
    *(case(name, X, f(3, 1)) for name in "Add Sub Mul Div Max Min Less LessOrEqual Greater GreaterOrEqual".split()),
    *(case(name, INTS, Const([[3], [-2], [5]])) for name in "Add Sub Mul Div Equal Max".split()),
    *(case(name, X > 0, f(20) > 0) for name in ("And", "Or")),
    *(case(f"Reduce{name}", X, opset=11, axes=[0, -1], keepdims=0) for name in "Sum Mean Max Min L2".split()),
    *(case(f"Reduce{name}", f(3, 1500, 2), Const([1])) for name in "Sum Mean Max Min".split()),
    *(case("Cast", 40 * np.abs(X), to=to) for to in (TensorProto.INT32, TensorProto.BOOL, TensorProto.FLOAT16)),
    case("ReduceSum", INTS),
    case("ReduceMax", f(2, 2500), Const([1])),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("Not", X > 0),
    case("Sum", X, f(20), f(1)),
    case("Add", f(3, dtype=np.float64), f(2, 1, dtype=np.float64)),
    case("CastLike", INTS, X),
    case("Gelu", X, approximate="tanh"),
    case("Pow", X, Const(3)),
    case("Clip", X, opset=10, min=-0.5),
    case("Clip", X, None, Const(0.5, np.float32)),
    case("Where", f(3, 1) > 0, X, f(20)),
    case("Shape", X, start=-2),
    case("Reshape", X, Const([0, -1, 4])),
    case("Reshape", X, np.array([0, 6, -1])),
    case("Flatten", X, axis=2),
    case("Squeeze", f(2, 1, 3), opset=11, axes=[1]),
    case("Unsqueeze", X, Const([-1, 0])),
    case("Expand", f(3, 1), np.array([2, 1, 4])),
    case("ConstantOfShape", np.array([2, 3]), value=numpy_helper.from_array(np.array([7], np.int32))),
    case("Range", np.array(10), np.array(-3), np.array(-4)),
    case("Tile", X, Const([2, 1, 3])),
    case("Concat", X, f(2, 0, 20), f(2, 4, 20), axis=-2),
    case("Gather", X, np.array([[-1, 0], [2, 2]], np.int32), axis=1),
    case("Slice", X, opset=9, starts=[1, -5], ends=[9, -1], axes=[1, 2]),
    case("Slice", X, np.array([-2, 99]), np.array([-99, 0]), Const([2, 0]), Const([-3, -1])),
    case("Split", X, Const([5, 15]), axis=2, outputs=2),
    case("Split", X, axis=2, num_outputs=3, outputs=3),
    case("Softmax", X, axis=0),
    case("Softmax", X, opset=11),
    case("LayerNormalization", X, Const(f(20)), Const(f(20)), outputs=3),
    case("LayerNormalization", X, f(3, 20), axis=1, epsilon=0.1),
    case("RMSNormalization", X, Const(f(20)), opset=23),
    case("MatMul", f(2, 1, 5, 7), f(3, 7, 9)),
    case("MatMul", f(7), f(2, 7, 9)),
    case("MatMul", f(300, 70), Const(f(70, 130))),
    case("MatMul", f(5, 7, dtype=np.float16), f(7, dtype=np.float16)),
    case("Gemm", f(7, 5), Const(f(9, 7)), f(5, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("MatMulInteger", codes(np.uint8, 2, 5, 7), codes(np.uint8, 7, 9), codes(np.uint8), codes(np.uint8, 9)),
    case("QuantizeLinear", X, Const(0.01, np.float32)),
    case("QuantizeLinear", X, Const([0.01, 0.02, 0.5], np.float32), Const([1, -2, 3], np.int8)),
    case("DequantizeLinear", codes(np.int8, 2, 3), Const([0.5, 2], np.float32), Const([1, -2], np.int8), axis=0),
    case("DynamicQuantizeLinear", X, outputs=3),
    case("DynamicQuantizeLinear", 0 * X, outputs=3),
    case("Attention", Q, *KV, opset=23, is_causal=1),
    case("Attention", Q, *KV, f(5, 7) > -1, opset=23, scale=0.1, softcap=2.0),
    case("Attention", Q, *KV, f(2, 1, 5, 10), f(2, 2, 3, 8), f(2, 2, 3, 6), opset=23, outputs=3),
    case("Attention", f(2, 5, 32), f(2, 7, 16), f(2, 7, 12), opset=23, q_num_heads=4, kv_num_heads=2),
]


@pytest.mark.parametrize("open_axes", [0, 1])
@pytest.mark.parametrize(("operator", "inputs", "opset", "outputs", "attributes"), CASES)
def test_operator_matches_onnxruntime(save, operator, inputs, opset, outputs, attributes, open_axes):
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    named = list(zip(names, inputs, strict=True))
    feed = {name: np.asarray(value) for name, value in named if name and not isinstance(value, Const)}
    constants = {name: value.array for name, value in named if isinstance(value, Const)}
    node = helper.make_node(operator, names, [f"y{index}" for index in range(outputs)], **attributes)
    # The length of a vector of sizes is a rank, and must be known.
    takes_sizes = any(array.dtype == np.int64 and array.ndim == 1 for array in feed.values())
    path = save([node], feed, constants, opset, open_axes=0 if takes_sizes else open_axes)
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    for options in ({}, {"no_fuse": True}):
        for got, wanted in zip(qfuse.InferenceSession(path, **options).run(None, feed), expected, strict=True):
            tolerance = 2e-3 if wanted.dtype == np.float16 else 2e-5
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=2 * tolerance, strict=True)
