"""Convolution, pooling and block-quantized products against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import qfuse
from onnx import helper

RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def decibels(path, feed, **options):
    (wanted,), (got,) = (
        onnxruntime.InferenceSession(path).run(None, feed),
        qfuse.InferenceSession(path, **options).run(None, feed),
    )
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    return 10 * np.log10(np.square(wanted, dtype=float).sum() / (np.square(got - wanted.astype(float)).sum() + 1e-30))


CONVOLUTIONS = [
    ((2, 3, 17, 19), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ((1, 8, 9, 9), (70, 8, 1, 1), {}),
    ((1, 8, 9, 9), (16, 8, 1, 1), {"strides": [2, 1]}),
    ((2, 6, 30), (17, 6, 3), {"dilations": [2], "pads": [1, 3]}),
    ((1, 12, 20, 20), (96, 4, 3, 2), {"group": 3, "auto_pad": "SAME_LOWER"}),
    ((2, 48, 11, 7), (48, 1, 3, 3), {"group": 48, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
    ((1, 10, 8, 8), (30, 2, 2, 2), {"group": 5}),
]


@pytest.mark.parametrize(("image", "weights", "attributes"), CONVOLUTIONS)
def test_a_block_in_float_and_int8(save, image, weights, attributes):
    feed, channels = {"x": f(*image)}, weights[0]
    constants = {"w": f(*weights), "b": f(channels), "g": f(channels), "v": f(channels) ** 2 + 0.5}
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["c"], **attributes),
        helper.make_node("BatchNormalization", ["c", "g", "b", "b", "v"], ["n"]),
        helper.make_node("Relu", ["n"], ["y"]),
    ]
    path = save(nodes, feed, constants, open_axes=1)
    assert min(decibels(path, feed), decibels(path, feed, no_fuse=True)) > 110
    assert 30 < decibels(path, feed, quantize="int8") < 60


@pytest.mark.parametrize(("image", "weights", "attributes"), CONVOLUTIONS)
def test_integer_convolutions(save, image, weights, attributes):
    feed = {"x": RANDOM.integers(256, size=image, dtype=np.uint8)}
    constants = {"w": RANDOM.integers(256, size=weights, dtype=np.uint8), "xz": np.uint8(90), "wz": np.uint8(131)}
    path = save([helper.make_node("ConvInteger", ["x", "w", "xz", "wz"], ["y"], **attributes)], feed, constants)
    assert decibels(path, feed) > 300
    constants |= {"xs": np.float32(0.02), "ws": f(weights[0]) ** 2 / 200 + 1e-3, "ys": np.float32(0.2)}
    constants |= {"wz": np.full(weights[0], 131, np.uint8), "b": RANDOM.integers(-999, 999, weights[0], np.int32)}
    node = helper.make_node("QLinearConv", ["x", "xs", "xz", "w", "ws", "wz", "ys", "xz", "b"], ["y"], **attributes)
    assert decibels(save([node], feed, constants), feed) > 65


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry_on_any_number_of_threads(save, seed):
    """Lines shorter and longer than a task, padding wider than the window, and sums deeper than a block."""
    pick = np.random.default_rng(seed).choice
    group, channels, kernel = pick([1, 1, 2]), pick([1, 3, 4, 12, 100, 300]), pick([1, 2, 3, 5], 2)
    image = (pick([1, 3]), group * channels, pick([9, 14]), pick([9, 14, 45, 150, 300][: 5 if channels < 100 else 3]))
    weights, options = (group * pick([16, 64]), channels, *kernel), {"threads": int(pick([1, 2, 5]))}
    attributes = {"strides": pick([1, 1, 2, 3], 2), "pads": pick([0, 1, 6], 4), "dilations": [pick([1, 2]), 1]}
    attributes = {name: list(map(int, sizes)) for name, sizes in attributes.items()} | {"group": int(group)}
    feed = {"x": f(*image)}
    path = save([helper.make_node("Conv", ["x", "w"], ["y"], **attributes)], feed, {"w": f(*weights)})
    assert decibels(path, feed, **options) > 110
    assert decibels(path, feed, quantize="int8", **options) > 30
    feed = {"x": RANDOM.integers(-128, 128, image, np.int8)}
    constants = {"w": RANDOM.integers(-64, 64, weights, np.int8), "xz": np.int8(-9)}
    path = save([helper.make_node("ConvInteger", ["x", "w", "xz"], ["y"], **attributes)], feed, constants)
    assert decibels(path, feed, **options) > 300


def test_image_sizes_may_be_open(save):
    feed, constants = {"x": f(1, 4, 13, 10)}, {"w": f(4, 4, 3, 3)}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], strides=[2, 2]),
        helper.make_node("Conv", ["a", "w"], ["c"], pads=[1, 1, 1, 1]),
        helper.make_node("Add", ["a", "c"], ["s"]),
        helper.make_node("Concat", ["s", "a"], ["j"], axis=1),
        helper.make_node("GlobalAveragePool", ["j"], ["y"]),
    ]
    assert decibels(save(nodes, feed, constants, open_axes=4), feed) > 110


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ("MaxPool", {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "dilations": [1, 2]}),
        ("AveragePool", {"kernel_shape": [3, 3], "strides": [3, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1}),
        ("AveragePool", {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER", "count_include_pad": 1}),
        ("GlobalMaxPool", {}),
    ],
)
def test_pooling(save, operator, attributes):
    feed = {"x": f(2, 5, 10, 12) - 2}
    assert decibels(save([helper.make_node(operator, ["x"], ["y"], **attributes)], feed), feed) > 120


@pytest.mark.parametrize(("bits", "depth", "zeros", "level"), [(4, 96, True, 0), (4, 80, False, 4), (8, 128, True, 4)])
def test_weights_in_blocks(save, bits, depth, zeros, level):
    blocks, feed = -(-depth // 32), {"x": f(2, 5, depth)}
    constants = {"w": RANDOM.integers(256, size=(50, blocks, 4 * bits), dtype=np.uint8), "s": f(50 * blocks)}
    if zeros:
        constants["z"] = RANDOM.integers(256, size=50 * -(-blocks * bits // 8), dtype=np.uint8)
    sizes = {"K": depth, "N": 50, "bits": bits, "block_size": 32, "accuracy_level": level}
    path = save(
        [helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes)], feed, constants
    )
    model = onnx.load(path)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    # Whether ONNX Runtime rounds the activations depends on the processor.
    assert decibels(path, feed) > (38 if level else 110)


def test_int8_weights_of_a_first_layer_are_fitted_to_smooth_images(save, tmp_path):
    """Edge filters cancel on smooth images, so that plain rounding of their weights is loud."""

    def smooth():
        # Whole numbers from 0 to 255 have exact codes, which leaves only the error of the weights.
        image = f(1, 3, 80, 80).cumsum(2).cumsum(3)
        return {"x": np.round(255 * (image - image.min()) / np.ptp(image))}

    weights = f(32, 3, 5, 5)
    weights -= weights.mean((2, 3), keepdims=True)
    feeds = [smooth() for _ in range(3)]
    path = save([helper.make_node("Conv", ["x", "w"], ["y"])], feeds[0], {"w": weights})

    def snr(budget):
        return qfuse.compile(path, tmp_path / "model.qf", quantize="int8", calibration=feeds, min_snr=budget)["y"]

    # In float the layer would be exact.
    plain = snr(-99)
    assert plain + 1 < snr(plain + 1) < 80
