import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import qfuse
from onnx import helper

ROOT = Path(__file__).parents[2]
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / "qfuse"
RANDOM = np.random.default_rng(0)


def batch(rows):
    return {"x": RANDOM.normal(size=(rows, 64)).astype(np.float32)}


@pytest.fixture
def planted(save):
    """Five layers. The fourth is fed a loud channel that it does not read."""
    weights = {f"w{layer}": RANDOM.normal(size=(64, 64)).astype(np.float32) / 8 for layer in range(5)}
    weights["w2"][:, 0] = 5
    weights["w3"][0] = 0
    nodes = []
    for layer in range(5):
        source = f"y{layer - 1}" if layer else "x"
        nodes.append(helper.make_node("MatMul", [source, f"w{layer}"], [f"z{layer}"], name=f"layer{layer}"))
        nodes.append(helper.make_node("Relu", [f"z{layer}"], [f"y{layer}"]))
    return save(nodes, batch(1), weights, open_axes=1)


def verify(model, *arguments):
    command = [COMMAND, "verify", model.with_suffix(".qf"), "--reference", model, "--input", model.with_name("in.npz")]
    done = subprocess.run([*command, "--format", "json", *arguments], capture_output=True, text=True, check=False)
    return done.returncode, json.loads(done.stdout), done.stderr


def test_verify_names_the_guilty_layer_first_and_gates_a_release(planted):
    feed = batch(200)
    np.savez(planted.with_name("in.npz"), **feed)
    with pytest.warns(UserWarning, match="real data"):
        qfuse.compile(planted, planted.with_suffix(".qf"), quantize="int8", min_snr=-50)
    status, found, _ = verify(planted)
    assert (status, found["also_calibrated"]) == (0, 0)
    assert "layer3" in found["layers"][0]["nodes"] and found["layers"][0]["share"] > 0.8

    got, wanted = (qfuse.InferenceSession(path).run(None, feed)[0] for path in (planted.with_suffix(".qf"), planted))
    cosines = (got * wanted).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(wanted, axis=1)
    (output,) = found["outputs"]
    assert output["changed_top"] == (got.argmax(1) != wanted.argmax(1)).sum() > 0
    assert [output["mean_cosine"], output["worst_cosine"]] == pytest.approx([cosines.mean(), cosines.min()], abs=1e-4)
    for limit, word in [("--min-snr=30", "SNR"), ("--min-cosine=0.999", "cosine"), ("--min-agreement=1", "agreement")]:
        status, _, message = verify(planted, limit)
        assert status == 1 and word in message

    qfuse.compile(planted, planted.with_suffix(".qf"), quantize="int8", calibration=[feed])
    status, found, _ = verify(planted, "--min-snr=21")
    assert (status, found["also_calibrated"]) == (0, 200)


def test_a_folder_and_a_generator_of_the_same_batches_give_the_same_bytes(planted, tmp_path):
    batches = [batch(rows) for rows in (3, 40, 1)]
    for index, feed in enumerate(batches):
        np.savez(tmp_path / f"{index}.npz", **feed)
    sources = {"folder": (tmp_path, 1), "generator": ((feed for feed in batches), 2)}
    for name, (calibration, threads) in sources.items():
        snr = qfuse.compile(planted, tmp_path / name, quantize="int8", calibration=calibration, threads=threads)
        assert snr["y4"] >= 22
    assert (tmp_path / "folder").read_bytes() == (tmp_path / "generator").read_bytes()


def test_a_strided_shortcut_shares_the_codes_of_its_image_and_is_verified(save):
    feed = {"x": RANDOM.normal(size=(1, 64, 31, 30)).astype(np.float32)}
    weights = {
        name: RANDOM.normal(size=(64, 64, size, size)).astype(np.float32)
        for name, size in zip("abc", (1, 1, 3), strict=True)
    }
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["short"], name="shortcut", strides=[2, 2]),
        helper.make_node("Conv", ["x", "b"], ["narrow"]),
        helper.make_node("Conv", ["narrow", "c"], ["long"], strides=[2, 2], pads=[1, 1, 1, 1]),
        helper.make_node("Add", ["short", "long"], ["y"]),
    ]
    model = save(nodes, feed, weights)
    np.savez(model.with_name("in.npz"), **feed)
    qfuse.compile(model, model.with_suffix(".qf"), quantize="int8", calibration=[feed])
    kernels = [kernel.op for kernel in qfuse.report(model.with_suffix(".qf")).kernels]
    assert sum(op.startswith("quantize") for op in kernels) == 2
    status, found, _ = verify(model, "--min-snr=33")
    shares = {name: layer["share"] for layer in found["layers"] for name in layer["nodes"]}
    assert status == 0 and 0 < shares["shortcut"] < 0.01


def test_no_output_replaces_the_external_data_of_a_model(planted):
    onnx.save(onnx.load(planted), planted, save_as_external_data=True, location="weights", size_threshold=0)
    data, inputs = planted.with_name("weights"), planted.with_name("in.npz")
    before = data.read_bytes()
    np.savez(inputs, **batch(1))
    with pytest.raises(qfuse.Error, match="weights is also an input"):
        qfuse.compile(planted, data)
    for command in (["compile"], ["report"], ["run", "-i", inputs]):
        done = subprocess.run([COMMAND, *command, planted, "-o", data], capture_output=True, text=True, check=False)
        assert done.returncode == 1 and "weights is also an input" in done.stderr
    assert data.read_bytes() == before


def test_verify_blames_nothing_for_codes_that_the_reference_has_too(save):
    feed = {"x": RANDOM.integers(-100, 100, (4, 32), np.int8)}
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "scale"], ["z"]),
        helper.make_node("Softmax", ["z"], ["p"]),
        helper.make_node("QuantizeLinear", ["p", "scale"], ["y"]),
    ]
    model = save(nodes, feed, {"scale": np.float32(0.01)})
    np.savez(model.with_name("in.npz"), **feed)
    qfuse.compile(model, model.with_suffix(".qf"))
    status, found, _ = verify(model, "--min-agreement=1")
    assert (status, found["layers"]) == (0, [])


def test_calibration_takes_one_feed_or_a_generator_for_two_passes_but_not_empty_batches(tmp_path):
    feed = {"input_ids": np.array([[7, 21, 3, 9]]), "attention_mask": np.ones((1, 4), np.int64)}

    def snr(calibration):
        model = ROOT / "models" / "encoder.onnx"
        return qfuse.compile(model, tmp_path / "out.qf", quantize="int8", attention="fp8", calibration=calibration)

    assert snr(feed) == snr([feed]) == snr(iter([feed]))
    with pytest.raises(qfuse.Error, match="only empty ones"):
        snr({name: array[:, :0] for name, array in feed.items()})
