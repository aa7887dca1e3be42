"""Time fastembed and sentence-transformers end to end, on ONNX Runtime and under qfuse.patch_onnxruntime().

    python benches/clients.py --zoo ZOO --data DATA [JOB ...]

ZOO and DATA are those of models/zoo.py. Each client loads each variant from a folder under ZOO/clients, with its own
defaults. The variants take turns, and a time is the lowest of the rounds. Errors are against ONNX Runtime's f32.
"""

import argparse
import csv
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import qfuse
from engines import ort_dynamic, ort_fused
from huggingface_hub import hf_hub_download

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FILES = ["config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]
SOURCES = {
    "minilm": (EMBEDDER, [*FILES, "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]),
    "rerank": (RERANKER, FILES),
}
VARIANTS = ["ort-f32", "ort-int8", "ort-fused-int8", "qfuse-f32", "qfuse-int8", "qfuse-int8-skip"]
ROUNDS = 3
Job = Callable[[], Any]


def prepare(zoo: Path, model: str, variant: str) -> Path:
    """A folder as a model hub has it, with the variant's file where each client looks."""
    folder, source = zoo / "clients" / model / variant, zoo / model / "model.onnx"
    onnx = folder / "onnx" / "model.onnx"
    if not onnx.exists():
        onnx.parent.mkdir(parents=True, exist_ok=True)
        repo, names = SOURCES[model]
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(hf_hub_download(repo, name), folder / name)
        if variant == "ort-fused-int8":
            ort_fused(source, source := folder / "fused")
        if variant in ("ort-int8", "ort-fused-int8"):
            ort_dynamic(source, onnx)
        else:
            onnx.symlink_to(source.resolve())
    if variant.startswith("qfuse-int8") and not onnx.with_suffix(".qf").exists():
        calibration, skips = zoo / model / "calibration", variant.endswith("skip")
        qfuse.compile(onnx, onnx.with_suffix(".qf"), quantize="int8", calibration=calibration, skip_padding=skips)
    return folder


def fastembed_embed(folder: Path, texts: list[str]) -> Job:
    from fastembed import TextEmbedding

    for file in (folder / "onnx").iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())
    model = TextEmbedding(EMBEDDER, specific_model_path=str(folder))
    return lambda: list(model.embed(texts))


def fastembed_rerank(folder: Path, texts: list[str]) -> Job:
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    model = TextCrossEncoder("Xenova/ms-marco-MiniLM-L-6-v2", specific_model_path=str(folder))
    return lambda: list(model.rerank(texts[0][:60], texts))


def st_encode(folder: Path, texts: list[str]) -> Job:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return lambda: model.encode(texts)


def st_predict(folder: Path, texts: list[str]) -> Job:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return lambda: model.predict([(texts[0][:60], text) for text in texts])


JOBS = {
    "fastembed-embed": ("minilm", fastembed_embed),
    "fastembed-rerank": ("rerank", fastembed_rerank),
    "st-encode": ("minilm", st_encode),
    "st-predict": ("rerank", st_predict),
}


def texts_for(model: str, data: Path) -> list[str]:
    """None of them is calibration data."""
    if model == "rerank":
        return (data / "wikitext2-paragraphs.txt").read_text().splitlines()[:64]
    with (data / "stsb-dev.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    return [text for index in np.random.default_rng(0).permutation(len(rows))[:512] for text in rows[index][:2]]


def compare(name: str, zoo: Path, data: Path, rounds: int) -> None:
    model, client = JOBS[name]
    jobs = {}
    # A reranker leaves out its padding without being asked.
    for variant in VARIANTS[:-1] if model == "rerank" else VARIANTS:
        folder = prepare(zoo, model, variant)
        if variant.startswith("qfuse"):
            qfuse.patch_onnxruntime()
        jobs[variant] = client(folder, texts_for(model, data))
        qfuse.unpatch_onnxruntime()
    results, seconds = {variant: np.array(job(), float) for variant, job in jobs.items()}, dict.fromkeys(jobs, np.inf)
    for _ in range(rounds):
        for variant, job in jobs.items():
            time.sleep(0.3)  # until the threads of the one before have stopped spinning
            start = time.perf_counter()
            job()
            seconds[variant] = min(seconds[variant], time.perf_counter() - start)
    wanted, theirs = results["ort-f32"], min(seconds["ort-int8"], seconds["ort-fused-int8"])
    for variant, got in results.items():
        error = np.abs(got - wanted).max()
        snr = 10 * np.log10(np.square(wanted).sum() / np.square(got - wanted).sum()) if error else np.inf
        speed = f"{1e3 * seconds[variant]:7.0f} ms  {theirs / seconds[variant]:.2f}x"
        print(f"{name:17}{variant:16}{speed}  SNR {snr:5.1f} dB  largest error {error:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    arguments = parser.parse_args()
    for name in arguments.jobs or JOBS:
        compare(name, arguments.zoo, arguments.data, arguments.rounds)


if __name__ == "__main__":
    main()
