"""The operators that are expanded on import, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import qfuse
from conftest import make_model
from onnx import helper
from onnx.reference import ReferenceEvaluator
from test_operators import Const, codes, f

CONTRIB = "com.microsoft"


def case(operator, *inputs, outputs="y", domain=CONTRIB, **attributes):
    """`outputs` has a letter for each output, or `_` for one that is left out."""
    return pytest.param((operator, inputs, outputs, domain, attributes), id=operator)


def w(*shape):
    return Const(0.3 * f(*shape))


def i32(values):
    return np.array(values, np.int32)


def scale(value):
    return Const(value, np.float32)


def coding(step, zero, dtype=np.uint8):
    return scale(step), Const(zero, dtype)


def coded(*shape, dtype=np.uint8):
    return codes(dtype, *shape), *coding(0.021, 120 if dtype == np.uint8 else -3, dtype)


def grouped(new, room, lengths, *more, batch=2, packed=False, **attributes):
    """Four query heads on two key heads. `lengths` count the new tokens, and `room` is the size of the past."""
    qkv = [f(batch, new, 128), None, None] if packed else [f(batch, new, width) for width in (64, 32, 32)]
    past = [None if room is None else f(batch, 2, room, 16) for _ in "kv"]
    inputs = [*qkv, *past, i32(lengths) - 1, i32(max(lengths)), *more]
    return case("GroupQueryAttention", *inputs, outputs="ykv", num_heads=4, kv_num_heads=2, **attributes)


X, IDS = f(2, 5, 16), i32([[1, 4, 2, 0, 0], [3, 3, 8, 6, 5]])
PADDING, LEFT_PADDING = i32([[1, 1, 1, 0, 0], [1] * 5]), i32([[0, 0, 1, 1, 1], [1] * 5])
PROJECTION, ANGLES, FEWER_ANGLES = (w(16, 48), w(48)), (w(20, 8), w(20, 8)), (w(20, 4), w(20, 4))
WEIGHTS, COLUMN_SCALES = Const(codes(np.int8, 16, 48) // 2), scale(np.linspace(0.002, 0.004, 48))
POSITIONS, OUT = IDS.astype(np.int64), coding(0.05, 100)
CASES = [
    case("Attention", X, *PROJECTION, num_heads=2),
    case("Attention", X, *PROJECTION, PADDING, num_heads=4, scale=0.2, mask_filter_value=-2.0),
    case("Attention", X, *PROJECTION, i32([3, 5]), num_heads=2),
    case("Attention", X, *PROJECTION, i32([4, 5, 1, 2]), num_heads=2),
    case("Attention", X, *PROJECTION, i32(f(2, 5, 5) > -1), None, f(1, 2, 5, 5), num_heads=2, mask_filter_value=-50.0),
    case("Attention", X, *PROJECTION, LEFT_PADDING, num_heads=2, unidirectional=1, mask_filter_value=-3.4e38),
    case("Attention", X, *PROJECTION, None, w(2, 2, 2, 3, 8), outputs="yp", num_heads=2, unidirectional=1),
    case("Attention", X, *PROJECTION, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    case("QAttention", codes(np.uint8, 2, 5, 16), WEIGHTS, w(48), scale(0.02), COLUMN_SCALES, PADDING,
         Const(128, np.uint8), num_heads=2),
    case("MultiHeadAttention", X, f(2, 7, 16), f(2, 7, 12), w(44), i32([7, 2]), f(2, 1, 5, 7), num_heads=2),
    case("MultiHeadAttention", X, f(2, 2, 7, 8), f(2, 2, 7, 8), w(48), num_heads=2),
    case("MultiHeadAttention", X, X + 1, -X, None, None, None, f(2, 2, 3, 8), f(2, 2, 3, 8), outputs="ykv",
         num_heads=2, unidirectional=1),
    case("MultiHeadAttention", X, f(2, 7, 16), f(2, 7, 16), num_heads=2, unidirectional=1),
    grouped(5, None, [5, 5]),
    grouped(5, 0, [5, 5], *ANGLES, do_rotary=1, packed=True, softcap=2.0),
    grouped(5, 9, [5, 5], local_window_size=2, scale=0.1),
    grouped(5, 0, [3, 5]),
    grouped(1, 6, [7, 7], *ANGLES, do_rotary=1, rotary_interleaved=1),
    grouped(1, 6, [4, 7], *ANGLES, do_rotary=1, local_window_size=3),
    grouped(1, 9, [4, 6], *ANGLES, np.array([[9], [2]]), f(2, 1, 1, 6), do_rotary=1),
    grouped(5, 0, [5, 5], *ANGLES, POSITIONS, f(1, 4, 5, 5), do_rotary=1),
    grouped(3, 4, [7], *ANGLES, batch=1, do_rotary=1),
    grouped(5, 0, [5, 5], causal=0),
    case("RotaryEmbedding", f(2, 5, 32), POSITIONS, *ANGLES),
    case("RotaryEmbedding", f(2, 3, 5, 16), Const([4]), *ANGLES, interleaved=1),
    case("RotaryEmbedding", f(2, 5, 32), POSITIONS, *FEWER_ANGLES, num_heads=2, rotary_embedding_dim=8),
    case("RotaryEmbedding", f(2, 3, 5, 16), *FEWER_ANGLES, POSITIONS, domain="", rotary_embedding_dim=8, interleaved=1),
    case("SimplifiedLayerNormalization", X, w(16), domain="", epsilon=0.1),
    case("SkipLayerNormalization", X, -2 * X + 1, w(16), w(16), w(16), outputs="y__s"),
    case("SkipLayerNormalization", X, w(5, 16), w(16), epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", X, X * X, w(16), w(16), outputs="y__s"),
    case("EmbedLayerNormalization", IDS, PADDING, w(9, 16), w(8, 16), w(2, 16), w(16), w(16), PADDING, outputs="yms"),
    case("EmbedLayerNormalization", IDS, None, w(9, 16), w(9, 16), None, w(16), w(16), None, IDS, outputs="ym"),
    case("Gelu", X),
    case("FastGelu", X),
    case("FastGelu", X, w(16)),
    case("BiasGelu", X, w(16)),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("FusedMatMul", f(2, 16, 5), w(7, 16), transA=1, transB=1, alpha=0.5),
    case("FusedMatMul", f(4, 2, 3, 5), f(4, 2, 3, 6), transA=1, transBatchA=1, transBatchB=1),
    case("FusedGemm", f(5, 16), w(7, 16), w(7), transB=1, alpha=2.0, activation="LeakyRelu", activation_alpha=0.2),
    case("DynamicQuantizeMatMul", X, WEIGHTS, COLUMN_SCALES, Const(np.arange(48) % 5, np.int8), w(48)),
    case("MatMulIntegerToFloat", codes(np.uint8, 2, 5, 16), WEIGHTS, scale([0.02]), COLUMN_SCALES,
         Const([9], np.uint8), None, w(48)),
    case("QuantizeLinear", X, *coding(0.001, 7, np.int16)),
    case("DequantizeLinear", *coded(2, 5)),
    case("QLinearMatMul", *coded(2, 5, 16), WEIGHTS, COLUMN_SCALES, Const([0] * 48, np.int8), *OUT, domain=""),
    case("QLinearMatMul", *coded(2, 5, 3), *coded(2, 3, 4), *OUT, domain=""),
    case("QGemm", *coded(5, 16), Const(WEIGHTS.array.T), COLUMN_SCALES, Const([0] * 48, np.int8),
         Const(np.arange(48) * 99, np.int32), *OUT, transB=1, alpha=0.5),
    case("QGemm", *coded(16, 5), WEIGHTS, *coding(0.01, 2, np.int8), transA=1),
    case("QLinearAdd", *coded(2, 5, 16), *coded(2, 1, 16), *OUT),
    case("QLinearMul", *coded(2, 16, dtype=np.int8), *coded(2, 16, dtype=np.int8), *coding(0.05, 3, np.int8)),
    case("QLinearSigmoid", *coded(2, 16), *coding(1 / 256, 0)),
    case("QLinearLeakyRelu", *coded(2, 16), *OUT, alpha=0.3),
    case("QLinearSoftmax", *coded(2, 3, 4), *coding(1 / 256, 0), opset=13, axis=1),
    case("QLinearSoftmax", *coded(2, 3, 4, dtype=np.int8), *coding(1 / 256, -128, np.int8), opset=11, axis=1),
    case("QLinearConcat", *OUT, *coded(2, 3), *coded(2, 4), axis=-1),
    case("QLinearWhere", f(2, 4) > 0, *coded(2, 4), *coded(2, 4), *OUT),
]  # fmt: skip


def write(folder, described, open_axes=0, opset=23):
    """Saves a model of one node, and gives its path and its inputs."""
    operator, inputs, outputs, domain, attributes = described
    named = {f"x{index}": value for index, value in enumerate(inputs) if value is not None}
    feed = {name: value for name, value in named.items() if not isinstance(value, Const)}
    constants = {name: value.array for name, value in named.items() if isinstance(value, Const)}
    names = [f"x{index}" if f"x{index}" in named else "" for index in range(len(inputs))]
    node = helper.make_node(operator, names, [name.strip("_") for name in outputs], domain=domain, **attributes)
    model = make_model([node], feed, constants, opset, open_axes=open_axes)
    model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx", feed


def assert_matches(path, feed, expected):
    for options in ({}, {"no_fuse": True}):
        for got, wanted in zip(qfuse.InferenceSession(path, **options).run(None, feed), expected, strict=True):
            if wanted.itemsize > 2:
                np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=4e-5, strict=True)
                continue
            # A value on a rounding boundary may go to either code.
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got.astype(int), wanted.astype(int), atol=1, strict=True)
            assert np.mean(got != wanted) < 0.1


@pytest.mark.parametrize("open_axes", [0, 1])
@pytest.mark.parametrize("described", CASES)
def test_operator_matches_onnxruntime(tmp_path, described, open_axes):
    path, feed = write(tmp_path, described, open_axes)
    assert_matches(path, feed, onnxruntime.InferenceSession(path).run(None, feed))


Q, K, V = f(2, 4, 5, 8), f(2, 2, 7, 8), f(2, 2, 7, 6)
HIDES_A_ROW = np.arange(35).reshape(5, 7) > 8
POISONED = np.where(np.arange(5)[:, None] < 3, np.float32("nan"), Q)


@pytest.mark.parametrize(
    "described",
    [
        case("Attention", Q, K, V, None, None, None, np.array([3, 7]), domain="", is_causal=1),
        case("Attention", Q, K, V, f(5, 6), domain="", left_window_size=1, right_window_size=2),
        case("Attention", POISONED, K, V, HIDES_A_ROW, domain=""),
        case("Attention", X, X, X, HIDES_A_ROW[:, :5], domain="", q_num_heads=2, kv_num_heads=2),
    ],
)
def test_attention_matches_the_specification(tmp_path, described):
    path, feed = write(tmp_path, described, open_axes=1, opset=25)
    assert_matches(path, feed, ReferenceEvaluator(str(path)).run(None, feed))


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        (*described.values, cause)
        for described, cause in [
            (case("Attention", X, *PROJECTION, num_heads=2, do_rotary=1), "do_rotary is not supported"),
            (case("Attention", X, *PROJECTION, num_heads=3), "does not divide into 3 heads"),
            (case("Attention", X, *PROJECTION), "does not give its num_heads"),
            (case("Attention", Q, f(2, 3, 7, 8), f(2, 3, 7, 8), domain=""), "cannot share 3 key heads"),
            (case("MultiHeadAttention", f(2, 5, 2, 3, 8), num_heads=2), "packed"),
            (grouped(5, 0, [5, 5], None, None, None, None, w(4)), "head_sink is not supported"),
            (case("RotaryEmbedding", f(2, 3, 5, 16), POSITIONS, *FEWER_ANGLES), "has angles for 8"),
            (case("SkipLayerNormalization", X, X, w(16), outputs="ym"), "mean and inv_std_var"),
        ]
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, described, cause):
    with pytest.raises(qfuse.Error, match=f"node '{described[0]}_0'.*{cause}"):
        qfuse.InferenceSession(write(tmp_path, described)[0])
