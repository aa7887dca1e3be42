"""Compile ONNX models into fused, quantized programs, and run them as ONNX Runtime does."""

from ._qfuse import Error, InferenceSession, NodeArg, __version__, compile

__all__ = ["Error", "InferenceSession", "NodeArg", "__version__", "compile"]
