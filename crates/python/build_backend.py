"""Builds the wheel with maturin, and adds the `qfuse` command and its runners, which maturin alone cannot."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin

build_sdist = maturin.build_sdist
get_requires_for_build_editable = maturin.get_requires_for_build_editable
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel

# maturin looks for this folder by the module's name, and pip installs its scripts side by side, as cargo does.
DATA = Path("qfuse._qfuse.data")


@contextmanager
def programs() -> Iterator[None]:
    # Naming the module's crate too selects the features that maturin will, so that tract is built once.
    command = "cargo build --release --bins -p qfuse-cli -p qfuse-python --message-format json-render-diagnostics"
    built = subprocess.run(command.split(), check=True, stdout=subprocess.PIPE)
    (DATA / "scripts").mkdir(parents=True, exist_ok=True)
    try:
        for message in map(json.loads, built.stdout.splitlines()):
            if message.get("executable"):
                shutil.copy(message["executable"], DATA / "scripts")
        yield
    finally:
        shutil.rmtree(DATA)


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    with programs():
        return str(maturin.build_wheel(*arguments, **keywords))


def build_editable(*arguments: Any, **keywords: Any) -> str:
    with programs():
        return str(maturin.build_editable(*arguments, **keywords))
