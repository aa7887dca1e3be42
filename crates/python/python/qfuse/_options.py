"""The types of the keyword options, which are named as the command's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Literal, TypeAlias, TypedDict

from numpy.typing import ArrayLike

StrPath: TypeAlias = str | PathLike[str]
Feed: TypeAlias = Mapping[str, ArrayLike]
# A file or folder as the command takes them, one feed, or several.
Inputs: TypeAlias = StrPath | Feed | Iterable[Feed]
Fusion: TypeAlias = Literal["attention", "norm", "gelu"]


class CpuOptions(TypedDict, total=False):
    threads: int | None
    isa: str | None


class MachineOptions(CpuOptions, total=False):
    target: Literal["cpu", "cuda", "cuda-portable"] | None
    f16: bool


class CompileOptions(CpuOptions, total=False):
    quantize: Literal["int8", "int4", "fp8"] | None
    calibration: Inputs | None
    min_snr: float | None
    keep_float: str | Sequence[str] | None
    attention: Literal["float", "int8", "fp8", "fp8-block", "mxfp8", "hif8"] | None
    attention_scales: StrPath | None
    no_fuse: bool
    disable_rule: str | Sequence[str] | None
    require_fused: Fusion | Sequence[Fusion] | None
    skip_padding: bool
    keep_padding: bool
    tokenizer: StrPath | None
    max_tokens: int | None
    pooling: Literal["mean", "first", "last"] | None


class Options(CompileOptions, MachineOptions):
    pass


def reusable(options: Options) -> Options:
    """For compiling more than once, which an iterator of calibration data would not last for."""
    data = options.get("calibration")
    return {**options, "calibration": list(data)} if isinstance(data, Iterator) else options
