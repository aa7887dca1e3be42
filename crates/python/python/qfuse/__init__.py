"""Compile ONNX models into fused, quantized programs, and run them as ONNX Runtime does."""

from ._compile import compile
from ._patch import patch_onnxruntime, unpatch_onnxruntime
from ._qfuse import Decoder, Error, NodeArg, __version__
from ._results import Bench, Diff, Record, Report, Verification, bench, diff, report, verify
from ._session import InferenceSession

__all__ = [
    "Bench",
    "Decoder",
    "Diff",
    "Error",
    "InferenceSession",
    "NodeArg",
    "Record",
    "Report",
    "Verification",
    "__version__",
    "bench",
    "compile",
    "diff",
    "patch_onnxruntime",
    "report",
    "unpatch_onnxruntime",
    "verify",
]
