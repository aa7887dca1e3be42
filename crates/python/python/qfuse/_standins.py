"""The classes that `patch_onnxruntime` puts in place of ONNX Runtime's."""

from __future__ import annotations

import ctypes
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _qfuse, _session
from ._options import Feed, Options, StrPath
from ._qfuse import Error

LOG = logging.getLogger("qfuse")
# Whatever the target, arrays come and go in the host's memory. Clients take this name to mean that.
PROVIDER = "CPUExecutionProvider"


class InferenceSession(_session.InferenceSession):
    """Takes the arguments of `onnxruntime.InferenceSession`."""

    options: ClassVar[Options] = {}

    def __init__(
        self,
        path_or_bytes: StrPath | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        options = self.options.copy()
        if sess_options is not None:
            if sess_options.optimized_model_filepath:
                raise Error("qfuse cannot write optimized_model_filepath; call qfuse.unpatch_onnxruntime() first")
            options.setdefault("threads", sess_options.intra_op_num_threads or None)
        self._sess_options = sess_options
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        if self._model_path is None or not self._start_compiled(Path(self._model_path), options):
            self._start(path_or_bytes, options)
        self.set_providers(providers, provider_options)

    def _start_compiled(self, source: Path, options: Options) -> bool:
        """Opens the .qf beside an ONNX file, if there is one."""
        compiled = source.with_suffix(".qf")
        if compiled == source or not compiled.exists():
            return False
        self._start(compiled, options)
        if self._model.source_hash != _qfuse.source_hash(source):
            raise Error(
                f"{compiled} is stale: it was not compiled from this {source.name}; compile it again or delete it"
            )
        # A warning, because a quantized file gives other numbers than the one that the program names.
        LOG.warning("qfuse runs %s in place of %s", compiled, source.name)
        return True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sess_options": None}

    def run(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> list[NDArray[Any]]:
        if run_options is not None and run_options.terminate:
            raise Error("the run was refused because its terminate flag is set")
        return self._session.run(output_names, input_feed)

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        names = [provider if isinstance(provider, str) else provider[0] for provider in providers or []]
        if "CUDAExecutionProvider" in names and self._machine.get("target") in (None, "cpu"):
            LOG.warning('qfuse runs this model on the CPU; for the GPU, call patch_onnxruntime(target="cuda")')

    def get_session_options(self) -> Any:
        import onnxruntime

        return self._sess_options or onnxruntime.SessionOptions()

    def get_overridable_initializers(self) -> list[_qfuse.NodeArg]:
        return []

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._receive(self.run(list(iobinding._buffers), iobinding._inputs, run_options))


def _array_at(device: str, element_type: DTypeLike | int, shape: Sequence[int], address: int) -> NDArray[Any]:
    if device != "cpu":
        raise Error(f"qfuse binds the host's memory only, not that of '{device}'")
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    dtype = np.dtype(element_type)
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class IOBinding:
    """Takes the calls of `onnxruntime.IOBinding`, for the host's memory."""

    original: ClassVar[Any]

    def __new__(cls, session: Any) -> Any:
        # A session from before the patch is still ONNX Runtime's.
        return super().__new__(cls) if isinstance(session, InferenceSession) else cls.original(session)

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, ArrayLike] = {}
        self._buffers: dict[str, NDArray[Any] | None] = {}
        self._outputs: list[NDArray[Any]] = []
        # Bound values own the memory that the arrays above point to.
        self._owners: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Addresses mean nothing in another process.
        return IOBinding, (self._session,)

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = _array_at(device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] = (),
        buffer_ptr: int | None = None,
    ) -> None:
        self._buffers[name] = None if buffer_ptr is None else _array_at(device_type, element_type, shape, buffer_ptr)

    def _view(self, name: str, value: Any) -> NDArray[Any]:
        self._owners[name] = value
        return _array_at(value.device_name().lower(), value.numpy().dtype, value.shape(), value.data_ptr())

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = self._view(name, ortvalue)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._buffers[name] = self._view(name, ortvalue)

    def _receive(self, outputs: list[NDArray[Any]]) -> None:
        if not self._buffers:
            raise Error("no output is bound")
        for (name, buffer), output in zip(self._buffers.items(), outputs, strict=True):
            if buffer is None:
                continue
            if (buffer.dtype, buffer.shape) != (output.dtype, output.shape):
                raise Error(
                    f"output '{name}' is {output.dtype}{output.shape}, but is bound to {buffer.dtype}{buffer.shape}"
                )
            np.copyto(buffer, output)
        self._outputs = outputs

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [output.copy() for output in self._outputs]

    def get_outputs(self) -> list[Any]:
        import onnxruntime

        return [onnxruntime.OrtValue.ortvalue_from_numpy(output) for output in self._outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs = []

    def synchronize_inputs(self) -> None:
        """The host's memory needs no waiting for."""

    synchronize_outputs = synchronize_inputs
