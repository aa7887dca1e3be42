import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


def make_model(nodes, feed, constants=None, opset=21, outputs=None, open_axes=0):
    """A model whose inputs are typed as `feed`, with their first `open_axes` axes left open.

    `open_axes` is one number for all inputs, or a dictionary by name.
    """
    counts = open_axes if isinstance(open_axes, dict) else dict.fromkeys(feed, open_axes)
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [None if axis < counts.get(name, 0) else size for axis, size in enumerate(array.shape)],
        )
        for name, array in feed.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs or nodes[-1].output if name]
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    graph = helper.make_graph(nodes, "case", inputs, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@pytest.fixture
def save(tmp_path):
    def write(*arguments, name="model.onnx", **keywords):
        onnx.save(make_model(*arguments, **keywords), tmp_path / name)
        return tmp_path / name

    return write
