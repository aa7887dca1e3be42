"""What the command's `report`, `bench` and `verify` print, as objects."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING

from . import _installed, _qfuse
from ._options import Inputs, Options, StrPath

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

    @classmethod
    def parse(cls, text: str, fields: str) -> Self:
        report = super().parse(text, fields)
        report.rules = vars(report.rules)
        return report


class Bench(_Result):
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


def report(model: StrPath, **options: Unpack[Options]) -> Report:
    """The kernels, the rules that made them, and what did not fuse."""
    return Report.parse(*_qfuse.report(model, options))


def bench(
    model: StrPath, inputs: Inputs | None = None, *, dims: Mapping[str, int] | None = None, **options: Unpack[Options]
) -> Bench:
    """Times a model unfused and fused, on `inputs` or on ones made up with the sizes in `dims`."""
    if inputs is not None and dims:
        raise ValueError("inputs and dims exclude each other")
    _installed.prepare_target(options)
    return Bench.parse(*_qfuse.bench(model, inputs, list((dims or {}).items()), options))


def verify(
    model: StrPath, inputs: Inputs, *, reference: StrPath | None = None, **options: Unpack[Options]
) -> Verification:
    """Compares a model with the float one, which a .qf needs as its `reference`."""
    _installed.prepare_target(options)
    return Verification.parse(*_qfuse.verify(model, reference, inputs, options))
