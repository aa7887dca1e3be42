"""Finds what pip installed along with this module."""

import ctypes
import functools
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from ._qfuse import Error


def _files(distribution: str, pattern: str) -> list[Path]:
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return []
    return [Path(file.locate()) for file in files if file.match(pattern)]


def runners() -> Path:
    """The folder of the programs that executables are made from."""
    for runner in _files("qfuse", "qfuse-runner*"):
        return runner.parent
    raise Error("this installation of qfuse has no runners to make an executable from; install it with pip")


@functools.cache
def _load_nvrtc() -> None:
    # The wheel's folder is on no search path, but a library that is loaded already is found by its name.
    for pattern in ("libnvrtc-builtins.so*", "libnvrtc.so*"):
        for library in _files("nvidia-cuda-nvrtc", pattern):
            ctypes.CDLL(str(library))


def prepare_target(options: Mapping[str, object]) -> None:
    if options.get("target") in ("cuda", "cuda-portable"):
        _load_nvrtc()
