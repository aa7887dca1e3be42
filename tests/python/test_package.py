"""The command and the executables that come with the installed package."""

import json
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import qfuse
from onnx import numpy_helper
from test_session import ENCODER, FEED

pytestmark = pytest.mark.skipif(not list(metadata.distributions(name="qfuse")), reason="qfuse is not installed")
COMMAND = Path(sysconfig.get_path("scripts"), "qfuse")
(WANTED,) = qfuse.InferenceSession(ENCODER).run(None, FEED)


def run(folder, *inputs):
    arguments = [word for name in inputs for word in ("-i", name)]
    return subprocess.run([COMMAND, "run", ENCODER, *arguments], cwd=folder, capture_output=True, text=True)


def test_the_module_and_the_command_make_the_same_executable(tmp_path):
    qfuse.compile(ENCODER, tmp_path / "first", executable=True)
    subprocess.run([COMMAND, "compile", ENCODER, "-o", tmp_path / "second", "--executable"], check=True)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    np.savez(tmp_path / "in.npz", **FEED)
    subprocess.run(["./first", "run", "-i", "in.npz", "-o", "out.npz"], cwd=tmp_path, env={}, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["hidden"], WANTED)


def test_an_executable_is_at_most_8_mb_larger_than_its_model(tmp_path):
    qfuse.compile(ENCODER, tmp_path / "model.qf")
    qfuse.compile(ENCODER, tmp_path / "program", executable=True)
    assert (tmp_path / "program").stat().st_size - (tmp_path / "model.qf").stat().st_size <= 8_000_000


def test_arrays_as_people_save_them(tmp_path):
    ids, mask = FEED.values()
    np.savez_compressed(tmp_path / "narrow.npz", input_ids=np.asfortranarray(ids, ">i4"), attention_mask=mask == 1)
    np.save(tmp_path / "ids.npy", ids.astype(np.uint16))
    np.save(tmp_path / "mask.npy", np.asfortranarray(mask))
    (tmp_path / "in.json").write_text(json.dumps({name: x.tolist() for name, x in FEED.items()}), "utf-8-sig")
    (data := tmp_path / "test_data_set_0").mkdir()
    (data / "input_0.pb").write_bytes(numpy_helper.from_array(ids).SerializeToString())
    (data / "input_1.pb").write_bytes(numpy_helper.from_array(mask, "attention_mask").SerializeToString())
    for inputs in [
        ["narrow.npz"],
        ["attention_mask=mask.npy", "input_ids=ids.npy"],
        ["in.json"],
        ["test_data_set_0"],
        ["test_data_set_0/input_1.pb", "input_ids=ids.npy"],
    ]:
        done = run(tmp_path, *inputs)
        assert done.returncode == 0, done.stderr
        np.testing.assert_array_equal(np.float32(json.loads(done.stdout)["hidden"]), WANTED)

    np.savez(tmp_path / "huge.npz", **FEED | {"input_ids": np.full(ids.shape, 2**63, np.uint64)})
    for inputs, message in [
        (["huge.npz"], "huge.npz: input 'input_ids': 9223372036854775808, at position 0, does not fit int64"),
        (["ids.npy"], "say which of 'input_ids', 'attention_mask' it is"),
        (["narrow.npz", "input_ids=ids.npy"], "'input_ids' is given twice"),
    ]:
        done = run(tmp_path, *inputs)
        assert done.returncode == 1 and message in done.stderr


def test_the_command_times_the_onnxruntime_that_is_installed_with_it():
    arguments = ["bench", ENCODER, "--against", "onnxruntime", "--format", "json"]
    done = subprocess.run([COMMAND, *arguments], env={}, capture_output=True, check=True)
    assert json.loads(done.stdout)["variants"][0]["name"] == f"onnxruntime {metadata.version('onnxruntime')}"
