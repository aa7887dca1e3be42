"""Compile ONNX models into fused, quantized programs, and run them as ONNX Runtime does."""

from ._qfuse import Decoder, Error, InferenceSession, NodeArg, __version__, compile

__all__ = ["Decoder", "Error", "InferenceSession", "NodeArg", "__version__", "compile"]
