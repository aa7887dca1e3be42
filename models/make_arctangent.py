"""Writes arctangent.onnx, the smallest model that needs tract."""

from pathlib import Path

import onnx

TEXT = '<ir_version: 10, opset_import: ["" : 21]> arctangent (float[count] x) => (float[count] y) { y = Atan (x) }'

onnx.save(onnx.parser.parse_model(TEXT), Path(__file__).with_name("arctangent.onnx"))
