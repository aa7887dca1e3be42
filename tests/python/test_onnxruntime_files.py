"""The example encoder as ONNX Runtime's optimiser and quantizer rewrite it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import qfuse
from onnxruntime import quantization

ENCODER = Path(__file__).parents[2] / "models" / "encoder.onnx"
FEED = {
    "input_ids": np.random.default_rng(0).integers(0, 200, (2, 12)),
    "attention_mask": np.ones((2, 12), np.int64),
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([FEED])

    def get_next(self):
        return next(self.batches, None)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def decibels(path):
    (wanted,), (got,) = (engine.InferenceSession(path).run(None, FEED) for engine in (onnxruntime, qfuse))
    return 10 * np.log10(np.sum(wanted**2) / max(np.sum((got - wanted) ** 2), 1e-30))


def test_optimised_file(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(ENCODER, options)
    assert {"BiasGelu", "FusedMatMul"} <= operators(path)
    assert decibels(path) > 90


def test_qoperator_file(tmp_path):
    path, formats = (
        tmp_path / "quantized.onnx",
        {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True},
    )
    quantization.quantize_static(ENCODER, path, Calibration(), quantization.QuantFormat.QOperator, **formats)
    assert {"QLinearMatMul", "QLinearAdd", "QLinearMul", "QLinearSoftmax"} <= operators(path)
    # A code that rounds the other way changes all that follows it.
    assert decibels(path) > 25
