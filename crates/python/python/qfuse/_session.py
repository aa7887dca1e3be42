from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from . import _installed, _qfuse
from ._options import Feed, MachineOptions, Options, StrPath
from ._results import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Sessions that came through a fork. Their threads did not, so freeing one could wait for ever on a lock.
_inherited: list[_qfuse.Session] = []


def _load(source: StrPath | bytes, options: Options) -> _qfuse.Model:
    if not isinstance(source, bytes):
        return _qfuse.Model(source, options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model")
        path.write_bytes(source)
        return _qfuse.Model(path, options)


class InferenceSession:
    """An .onnx or .qf file, or the bytes of one, ready to run. Threads may share it.

    It pickles as the compiled model with its weights, and goes on working in a forked child.
    """

    def __init__(self, path: StrPath | bytes, **options: Unpack[Options]) -> None:
        self._start(path, options)

    def _start(self, source: StrPath | bytes, options: Options) -> None:
        _installed.prepare_target(options)
        self._model = _load(source, options)
        self._machine = {key: value for key, value in options.items() if key in MachineOptions.__annotations__}
        self._opened = (os.getpid(), self._model.open(self._machine))

    @property
    def _session(self) -> _qfuse.Session:
        process, session = self._opened
        if process != os.getpid():
            _inherited.append(session)
            self._opened = (os.getpid(), session := self._model.open(self._machine))
        return session

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": self._model.to_bytes(), "_opened": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(state["_model"], state["_machine"])

    def get_inputs(self) -> list[_qfuse.NodeArg]:
        return self._session.get_inputs()

    def get_outputs(self) -> list[_qfuse.NodeArg]:
        return self._session.get_outputs()

    def run(self, output_names: Sequence[str] | None, input_feed: Feed) -> list[NDArray[Any]]:
        """Computes the named outputs, or all of them for None or an empty list."""
        return self._session.run(output_names, input_feed)

    def decoder(self) -> _qfuse.Decoder:
        """A stream of decoding that keeps the model's KV cache inside."""
        return self._session.decoder()

    def report(self) -> Report:
        return Report.parse(*self._model.report(self._machine))
