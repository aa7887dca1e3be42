"""What the command's `report`, `bench`, `verify` and `diff` print, as objects."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal

from . import _installed, _qfuse
from ._options import Inputs, Options, StrPath, reusable

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Record(SimpleNamespace):
    """Has the fields of an object in the command's JSON as attributes."""


class _Result(Record):
    """Prints as the command's text."""

    _text: str

    @classmethod
    def parse(cls, text: str, fields: str) -> Self:
        return cls(_text=text, **vars(json.loads(fields, object_hook=lambda each: Record(**each))))

    def __repr__(self) -> str:
        return self._text


class Report(_Result):
    source_hash: str
    kernels: list[Record]
    rules: dict[str, int]
    not_fused: list[Record]
    accuracy: Record | None
    dead_rows: Record
    padding: Record
    copies: list[Record]
    sizes: list[tuple[str, int]]
    measured: Record | None

    @classmethod
    def parse(cls, text: str, fields: str) -> Self:
        report = super().parse(text, fields)
        report.rules = vars(report.rules)
        return report


class Bench(_Result):
    machine: str
    target: str
    isa: str
    threads: int
    inputs: list[str]
    batches: int
    variants: list[Record]


class Verification(_Result):
    batches: int
    also_calibrated: int
    same_source: bool
    outputs: list[Record]
    layers: list[Record]


class Diff(_Result):
    old: Record
    new: Record
    ports: list[Record]
    kernels: list[Record]
    newly_missed: list[Record]
    no_longer_missed: list[Record]
    note: str


def _pairs(dims: Mapping[str, int] | None) -> list[tuple[str, int]] | None:
    return list(dims.items()) if dims else None


def report(
    model: StrPath,
    inputs: Inputs | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    reference: StrPath | None = None,
    html: StrPath | None = None,
    **options: Unpack[Options],
) -> Report:
    """The kernels, what they replace and save, and what did not fuse. It also writes the page, if `html` names a file.

    With `inputs` or `dims` it times each kernel and measures its error, for which a .qf needs its `reference`.
    """
    _installed.prepare_target(options)
    return Report.parse(*_qfuse.report(model, reference, inputs, _pairs(dims), html, options))


def bench(
    model: StrPath,
    inputs: Inputs | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    against: Literal["onnxruntime"] | None = None,
    chart: StrPath | None = None,
    **options: Unpack[Options],
) -> Bench:
    """Times a model unfused and fused, on `inputs` or on ones made up with the sizes in `dims`.

    `against` puts this environment's ONNX Runtime first, as the baseline. `chart` names an SVG file to write.
    """
    if against not in (None, "onnxruntime"):
        raise ValueError(f"against is {against!r}, but must be 'onnxruntime'")
    _installed.prepare_target(options)
    return Bench.parse(*_qfuse.bench(model, inputs, _pairs(dims), against and sys.executable, chart, options))


def diff(
    old: StrPath,
    new: StrPath,
    inputs: Inputs | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    **options: Unpack[Options],
) -> Diff:
    """Compares two exports of one model: their interfaces, kernels, times and missed fusions."""
    _installed.prepare_target(options)
    return Diff.parse(*_qfuse.diff(old, new, inputs, _pairs(dims), reusable(options)))


def verify(
    model: StrPath, inputs: Inputs, *, reference: StrPath | None = None, **options: Unpack[Options]
) -> Verification:
    """Compares a model with the float one, which a .qf needs as its `reference`."""
    _installed.prepare_target(options)
    return Verification.parse(*_qfuse.verify(model, reference, inputs, options))
