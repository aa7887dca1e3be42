"""The engines that qfuse is compared with: how each one's file is made from a model's folder, and how it is called."""

import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

os.environ |= {"CI": "true", "NNCF_CI": "1"}  # switches the peers' telemetry off

Feed = dict[str, np.ndarray]
Runner = Callable[[Feed], list[np.ndarray]]
FLOAT = ("ort-f32", "ort-fused-f32", "openvino-f32")
REDUCED = (
    "ort-int8",
    "ort-fused-int8",
    "ort-static-int8",
    "ort-nbits8",
    "openvino-bf16",
    "openvino-int8",
    "openvino-w8",
)
OURS = ("qfuse-f32", "qfuse-int8")
USABLE_DB = 15.0  # below this a peer's answers are too damaged for its speed to count


def feeds(folder: Path) -> dict[str, Feed]:
    return {path.stem: dict(np.load(path)) for path in sorted(folder.glob("*.npz"))}


def ort_fused(source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    kinds = {"gpt2": "gpt2", "smollm2": "gpt2", "vit": "vit", "whisper": "bart"}
    optimize_model(str(source), kinds.get(source.parent.name, "bert"), opt_level=1).save_model_to_file(str(target))


def ort_dynamic(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]  # stale shapes stop the quantizer
    contrib = any(node.op_type == "Attention" and node.domain for node in model.graph.node)
    quantization.quantize_dynamic(
        model,
        target,
        ["MatMul", "Attention"] if contrib else ["MatMul"],
        per_channel=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def ort_nbits(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    model = ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()
    quantizer = MatMulNBitsQuantizer(model.model, bits=8, block_size=128, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def ort_static(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches: Iterator[Feed] = iter(feeds(source.parent / "calibration").values())

        def get_next(self) -> Feed | None:
            return next(self.batches, None)

    operators = None if source.parent.name.startswith("resnet") else ["MatMul", "Gemm"]
    model = onnx.load(source)
    if model.opset_import[0].version < 13:  # per-channel scales need opset 13
        model = onnx.version_converter.convert_version(model, 13)
    quantization.quantize_static(
        model,
        target,
        Reader(),
        op_types_to_quantize=operators,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def nncf_quantized(source: Path, target: Path, weights_only: bool) -> None:
    import nncf
    import openvino

    model = openvino.convert_model(source)
    if weights_only:
        model = nncf.compress_weights(model)
    else:
        batches = list(feeds(source.parent / "calibration").values())
        kind = None if source.parent.name.startswith("resnet") else nncf.ModelType.TRANSFORMER
        model = nncf.quantize(model, nncf.Dataset(batches), model_type=kind, subset_size=len(batches))
    openvino.save_model(model, target, compress_to_fp16=False)


def prepare(engine: str, folder: Path, fresh: bool = False) -> Path:
    """The file that an engine loads, made if it is missing."""
    source, peers = folder / "model.onnx", folder / "peers"
    if engine in ("ort-f32", "openvino-f32", "openvino-bf16"):
        return source
    target = peers / (engine + {"ort": ".onnx", "openvino": ".xml", "qfuse": ".qf"}[engine.split("-")[0]])
    if target.exists() and not fresh:
        return target
    if engine.startswith("qfuse"):
        import qfuse

        options: dict[str, Any] = (
            {} if engine == "qfuse-f32" else {"quantize": engine.split("-")[1], "calibration": folder / "calibration"}
        )
        qfuse.compile(source, target, **options)
    elif engine.startswith("openvino"):
        nncf_quantized(source, target, weights_only=engine == "openvino-w8")
    elif engine == "ort-fused-int8":
        ort_dynamic(prepare("ort-fused-f32", folder), target)
    else:
        makers = {
            "ort-fused-f32": ort_fused,
            "ort-int8": ort_dynamic,
            "ort-static-int8": ort_static,
            "ort-nbits8": ort_nbits,
        }
        makers[engine](source, target)
    return target


def loader(engine: str, path: Path, threads: int) -> Callable[[], Runner]:
    """Import the engine now; the returned function loads the model."""
    if engine.startswith("openvino"):
        import openvino

        def load_openvino() -> Runner:
            config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
            if engine in ("openvino-f32", "openvino-bf16"):
                config["INFERENCE_PRECISION_HINT"] = engine.split("-")[1]
            else:
                config["CACHE_DIR"] = str(path.parent / "openvino-cache")
            request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
            return lambda feed: list(request.infer(feed, share_inputs=True, share_outputs=True).to_tuple())

        return load_openvino
    module = importlib.import_module("onnxruntime" if engine.startswith("ort") else "qfuse")
    if engine.startswith("ort"):
        options = module.SessionOptions()
        options.intra_op_num_threads = threads
        arguments: dict[str, Any] = {"sess_options": options}
    else:
        arguments = {"threads": threads}

    def load_session() -> Runner:
        session = module.InferenceSession(str(path), **arguments)
        narrow = {
            port.name for port in session.get_inputs() if port.type == "tensor(int32)"
        }  # ORT's optimizer retypes them
        return lambda feed: session.run(None, feed | {name: feed[name].astype(np.int32) for name in narrow})

    return load_session
