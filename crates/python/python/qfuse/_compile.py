from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from . import _installed, _qfuse
from ._options import CompileOptions, StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compile(
    source: StrPath, target: StrPath, *, executable: bool = False, **options: Unpack[CompileOptions]
) -> dict[str, float]:
    """Writes a .qf, or a program that runs by itself. Either serves the CPU and the GPU alike.

    Gives the signal-to-noise ratio of each output that quantizing measured.
    """
    snr, is_doubtful = _qfuse.compile(source, target, _installed.runners() if executable else None, options)
    if is_doubtful:
        message = "the quantization error was not measured on real data; pass calibration, or check with `qfuse verify`"
        warnings.warn(message, stacklevel=2)
    return snr
