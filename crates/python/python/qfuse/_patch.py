"""Makes libraries that import `onnxruntime` run their models on qfuse."""

from __future__ import annotations

import multiprocessing
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import _standins
from ._options import Options, reusable

if TYPE_CHECKING:
    from typing_extensions import Unpack

_originals: dict[str, Any] = {}


class _Heirloom:
    """Patches the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (_standins.InferenceSession.options,)


def _inherit(options: Options) -> _Heirloom:
    patch_onnxruntime(**options)
    return _Heirloom()


def _settings_for_children() -> dict[str, Any]:
    # multiprocessing copies these into each new process, with any start method, before it runs its target.
    settings: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return settings


def _rebind(old: type, new: type, sparing: tuple[str, ...]) -> None:
    """Follows `from onnxruntime import ...` into every module that has done it."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in sparing:
            # Past any `__getattribute__`, which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            names.update({key: new for key, value in list(names.items()) if value is old})


def patch_onnxruntime(**options: Unpack[Options]) -> None:
    """Replaces ONNX Runtime's `InferenceSession` and `IOBinding`, here and in `multiprocessing` workers started later.

    Each new session gets `options`. Where a `model.qf` lies beside `model.onnx`, it runs that.
    """
    import onnxruntime

    if not _originals:
        _originals.update(InferenceSession=onnxruntime.InferenceSession, IOBinding=onnxruntime.IOBinding)
        _standins.IOBinding.original = onnxruntime.IOBinding
    _standins.InferenceSession.options = reusable(options)
    _rebind(_originals["InferenceSession"], _standins.InferenceSession, ())
    # Sessions from before the patch check bindings against the class in their own module.
    _rebind(_originals["IOBinding"], _standins.IOBinding, (_originals["IOBinding"].__module__,))
    _settings_for_children()["qfuse"] = _Heirloom()


def unpatch_onnxruntime() -> None:
    """Gives ONNX Runtime its classes back. Sessions that exist stay as they are."""
    for name, original in _originals.items():
        _rebind(getattr(_standins, name), original, (_standins.__name__,))
    _settings_for_children().pop("qfuse", None)
