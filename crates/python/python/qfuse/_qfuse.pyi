from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

__version__: str

class _Options(TypedDict, total=False):
    quantize: Literal["int8", "int4", "fp8"] | None
    calibration: str | PathLike[str] | Mapping[str, ArrayLike] | Iterable[Mapping[str, ArrayLike]] | None
    min_snr: float | None
    keep_float: str | Sequence[str] | None
    attention: Literal["float", "int8", "fp8", "fp8-block", "mxfp8", "hif8"] | None
    attention_scales: str | PathLike[str] | None
    no_fuse: bool
    disable_rule: str | Sequence[str] | None
    skip_padding: bool
    keep_padding: bool
    target: Literal["cpu", "cuda", "cuda-portable"] | None
    f16: bool
    threads: int | None
    isa: str | None

class Error(RuntimeError): ...

class NodeArg:
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> list[int | str | None] | None: ...
    @property
    def type(self) -> str: ...

class Decoder:
    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...
    def step(self, input_feed: Mapping[str, ArrayLike]) -> list[NDArray[Any]]: ...
    def truncate(self, tokens: int) -> None: ...
    def __len__(self) -> int: ...

class InferenceSession:
    def __init__(self, path: str | PathLike[str], **options: Unpack[_Options]) -> None: ...
    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...
    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike]) -> list[NDArray[Any]]: ...
    def decoder(self) -> Decoder: ...

def compile(
    source: str | PathLike[str], target: str | PathLike[str], **options: Unpack[_Options]
) -> dict[str, float]: ...
