"""Export real pretrained models to ONNX, with real inputs, into a folder.

    python models/zoo.py --data DATA --out ZOO [NAME ...]

ZOO/NAME/model.onnx           the model, as its usual exporter writes it
ZOO/NAME/cases/CASE.npz       one timed workload: an array for each model input
ZOO/NAME/calibration/N.npz    batches to calibrate a quantizer on
ZOO/NAME/eval/N.npz           other batches, to measure quality on
ZOO/NAME/task.json            how quality is scored, and the labels

DATA holds public data, which is not part of this project:

stsb-dev.csv                  the STS Benchmark's development set: sentence, sentence, score
sst2-dev.tsv                  SST-2's development set, with no header: sentence, label
sst2-train-head.tsv           the first few hundred rows of its training set
wikitext2-paragraphs.txt      at least 280 paragraphs of WikiText-2, one a line
imagenet/CLASS.jpg            ImageNet photographs of 224 by 224 pixels, named by the index of their class
speech.wav                    about 11 seconds of speech, 16 kHz, 16-bit, mono
"""

import argparse
import csv
import json
import shutil
import wave
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers.integrations.executorch import sdpa_mask_without_vmap

Feed = dict[str, np.ndarray]
Axes = dict[str, dict[int, str]]


@dataclass
class Inputs:
    cases: dict[str, Feed]
    calibration: list[Feed]
    evaluation: list[Feed]
    task: dict[str, Any] = field(default_factory=lambda: {"score": None})


class Wrapped(torch.nn.Module):
    """A model behind a function of flat tensors, which is what the exporters take."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(self.model, *tensors)


def export(module: Wrapped, sample: Feed, axes: Axes, outputs: list[str], path: Path, opset: int, dynamo: bool) -> None:
    args = tuple(torch.from_numpy(array) for array in sample.values())
    shapes = {"dynamic_shapes": (tuple(axes[name] for name in sample),)} if dynamo else {"dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            args,
            str(path),
            input_names=list(sample),
            output_names=outputs,
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **shapes,
        )


def chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass
class Data:
    folder: Path

    def paragraphs(self) -> list[str]:
        return (self.folder / "wikitext2-paragraphs.txt").read_text().splitlines()

    def long_text(self) -> list[str]:
        return [" ".join(self.paragraphs()[:12])]

    def sts_pairs(self) -> list[list[str]]:
        """STS-B in a fixed shuffled order, so that a batch mixes captions, forum posts and news."""
        with (self.folder / "stsb-dev.csv").open(newline="") as file:
            rows = list(csv.reader(file))
        return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]

    def sst2_rows(self, name: str) -> list[list[str]]:
        return [line.split("\t") for line in (self.folder / name).read_text().splitlines()]

    def speech(self) -> np.ndarray:
        with wave.open(str(self.folder / "speech.wav")) as file:
            return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 32768


Builder = Callable[[Data, Path], Inputs]


def encoder_of(repo: str, names: Sequence[str]) -> Callable[..., Feed]:
    tokenizer = hf.AutoTokenizer.from_pretrained(repo)

    def encode(*texts: Sequence[str], limit: int = 256) -> Feed:
        batch = tokenizer(*map(list, texts), padding=True, truncation=True, max_length=limit, return_tensors="np")
        return {name: batch[name].astype(np.int64) for name in names}

    return encode


def text_axes(names: Sequence[str]) -> Axes:
    return {name: {0: "batch", 1: "sequence"} for name in names}


BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
PLAIN_INPUTS = BERT_INPUTS[:2]


def sentence_inputs(data: Data, encode: Callable[..., Feed], score: str | None) -> Inputs:
    rows = data.sts_pairs()
    held, rest = rows[:512], [row[0] for row in rows[512:]]
    return Inputs(
        cases={
            "query": encode(["how do i make a transformer model run faster on a small server"]),
            "batch32": encode(rest[:32]),
            "sorted32": encode(sorted(rest, key=len)[480:512]),
            "passages8": encode(data.paragraphs()[100:108]),
        },
        calibration=[encode(batch) for batch in chunks(rest[32:160] + data.paragraphs()[200:232], 8)],
        evaluation=[encode(batch) for batch in chunks([text for row in held for text in row[:2]], 16)],
        task={"score": score, "labels": [float(row[2]) for row in held]},
    )


def minilm(data: Data, path: Path) -> Inputs:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), path)
    encode = encoder_of(repo, BERT_INPUTS)
    inputs = sentence_inputs(data, encode, None)
    inputs.cases = {"query": inputs.cases["query"], "dense128": encode(data.long_text(), limit=128)}
    inputs.evaluation = inputs.evaluation[:8]
    return inputs


def embedder(repo: str, names: Sequence[str], opset: int, dynamo: bool) -> Builder:
    def pooled(model: Any, *tensors: torch.Tensor) -> torch.Tensor:
        hidden = model(**dict(zip(names, tensors, strict=False))).last_hidden_state
        mask = tensors[1].unsqueeze(-1).expand(hidden.size()).to(hidden.dtype)
        return torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9), dim=1)

    def build(data: Data, path: Path) -> Inputs:
        inputs = sentence_inputs(data, encoder_of(repo, names), "spearman")
        export(
            Wrapped(hf.AutoModel.from_pretrained(repo), pooled),
            inputs.cases["batch32"],
            text_axes(names),
            ["sentence_embedding"],
            path,
            opset,
            dynamo,
        )
        return inputs

    return build


def logits_of(names: Sequence[str]) -> Callable[..., torch.Tensor]:
    return lambda model, *tensors: model(**dict(zip(names, tensors, strict=False))).logits


def rerank(data: Data, path: Path) -> Inputs:
    repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
    encode, texts = encoder_of(repo, BERT_INPUTS), data.paragraphs()

    def search(start: int, size: int) -> Feed:
        query = " ".join(texts[start].split()[:10])
        return encode([query] * size, texts[start : start + size])

    inputs = Inputs(
        {"top16": search(0, 16)},
        [search(start, 4) for start in range(200, 280, 4)],
        [search(start, 8) for start in range(20, 148, 8)],
    )
    model = hf.AutoModelForSequenceClassification.from_pretrained(repo, attn_implementation="eager")
    export(
        Wrapped(model, logits_of(BERT_INPUTS)),
        inputs.cases["top16"],
        text_axes(BERT_INPUTS),
        ["logits"],
        path,
        14,
        False,
    )
    return inputs


def sst2(data: Data, path: Path) -> Inputs:
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    encode, rows = encoder_of(repo, PLAIN_INPUTS), data.sst2_rows("sst2-dev.tsv")
    texts = [row[0] for row in rows]
    inputs = Inputs(
        {"single": encode(texts[2:3]), "batch32": encode(texts[:32])},
        [encode(batch) for batch in chunks([row[0] for row in data.sst2_rows("sst2-train-head.tsv")], 8)],
        [encode(batch) for batch in chunks(texts, 16)],
        {"score": "accuracy", "labels": [int(row[1]) for row in rows]},
    )
    model = hf.AutoModelForSequenceClassification.from_pretrained(repo)
    export(
        Wrapped(model, logits_of(PLAIN_INPUTS)),
        inputs.cases["batch32"],
        text_axes(PLAIN_INPUTS),
        ["logits"],
        path,
        17,
        False,
    )
    return inputs


def bert(data: Data, path: Path) -> Inputs:
    repo = "dslim/bert-base-NER"
    encode, texts = encoder_of(repo, BERT_INPUTS), data.paragraphs()
    inputs = Inputs(
        {"dense128": encode(data.long_text(), limit=128), "dense512": encode(data.long_text(), limit=512)},
        [encode(batch, limit=128) for batch in chunks(texts[200:264], 2)],
        [encode(batch, limit=128) for batch in chunks(texts[20:52], 4)],
        {"score": "agreement"},
    )
    model = hf.AutoModelForTokenClassification.from_pretrained(repo)
    export(
        Wrapped(model, logits_of(BERT_INPUTS)), encode(texts[:3]), text_axes(BERT_INPUTS), ["logits"], path, 18, True
    )
    return inputs


def image_model(repo: str, opset: int, dynamo: bool) -> Builder:
    def build(data: Data, path: Path) -> Inputs:
        processor = hf.AutoImageProcessor.from_pretrained(repo, use_fast=False)
        files = sorted((data.folder / "imagenet").glob("*.jpg"))
        mean, std = (np.array(values, np.float32) for values in (processor.image_mean, processor.image_std))

        def encode(batch: Sequence[Path]) -> Feed:
            pixels = np.stack([np.asarray(Image.open(file), np.float32) / 255 for file in batch])
            return {"pixel_values": np.ascontiguousarray(((pixels - mean) / std).transpose(0, 3, 1, 2))}

        held = [file for index, file in enumerate(files) if index % 4]
        inputs = Inputs(
            {"image": encode(files[:1])},
            [encode(batch) for batch in chunks(files[::4], 2)],
            [encode(batch) for batch in chunks(held, 4)],
            {"score": "accuracy", "labels": [int(file.stem) for file in held]},
        )
        classifier = hf.AutoModelForImageClassification.from_pretrained(repo)
        module = Wrapped(classifier, lambda model, pixels: model(pixel_values=pixels)["logits"])
        export(module, encode(files[:2]), {"pixel_values": {0: "batch"}}, ["logits"], path, opset, dynamo)
        return inputs

    return build


def whisper(data: Data, path: Path) -> Inputs:
    repo = "openai/whisper-tiny"
    extractor = hf.AutoFeatureExtractor.from_pretrained(repo)

    def clip(seed: int) -> Feed:
        rng = np.random.default_rng(seed)
        audio = np.roll(np.tile(data.speech(), 3), rng.integers(160_000))[
            : rng.integers(160_000, 480_000)
        ] * rng.uniform(0.3, 1)
        return {"input_features": extractor(audio, sampling_rate=16_000, return_tensors="np")["input_features"]}

    inputs = Inputs({"clip30s": clip(0)}, [clip(seed) for seed in range(1, 9)], [clip(seed) for seed in range(9, 13)])
    module = Wrapped(
        hf.WhisperModel.from_pretrained(repo).encoder, lambda model, features: model(features).last_hidden_state
    )
    export(module, clip(0), {"input_features": {0: "batch"}}, ["last_hidden_state"], path, 17, False)
    return inputs


def decoder(repo: str) -> Builder:
    """A causal language model with its KV cache as inputs and outputs, named as the hub's exports name them."""

    def step(model: Any, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = hf.DynamicCache.from_legacy_cache(tuple(zip(past[::2], past[1::2], strict=False)))
        result = model(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
        )
        return (result.logits, *(tensor for pair in result.past_key_values.to_legacy_cache() for tensor in pair))

    def build(data: Data, path: Path) -> Inputs:
        hf.AttentionMaskInterface.register("sdpa", sdpa_mask_without_vmap)  # vmap cannot be traced
        model = hf.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
        config, module = model.config, Wrapped(model, step)
        tokens = np.array(hf.AutoTokenizer.from_pretrained(repo)(" ".join(data.paragraphs()))["input_ids"], np.int64)
        slots = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = config.hidden_size // config.num_attention_heads

        def feed(start: int, length: int, past: int = 0) -> Feed:
            cache = [np.zeros((1, heads, 0, width), np.float32)] * len(slots)
            if past:
                with torch.no_grad():
                    prompt = module(*map(torch.from_numpy, feed(start, past).values()))
                cache = [np.ascontiguousarray(tensor.numpy()) for tensor in prompt[1:]]
            return {
                "input_ids": tokens[None, start + past : start + past + length],
                "attention_mask": np.ones((1, past + length), np.int64),
                "position_ids": np.arange(past, past + length, dtype=np.int64)[None],
                **{f"past_key_values.{slot}": array for slot, array in zip(slots, cache, strict=False)},
            }

        axes: Axes = {**text_axes(["input_ids", "position_ids", "logits"]), "attention_mask": {0: "batch", 1: "total"}}
        for slot in slots:
            axes |= {f"past_key_values.{slot}": {0: "batch", 2: "past"}, f"present.{slot}": {0: "batch", 2: "total"}}
        export(module, feed(0, 5, past=7), axes, ["logits", *(f"present.{slot}" for slot in slots)], path, 17, False)
        return Inputs(
            {"prefill256": feed(0, 256), "decode256": feed(0, 1, past=256)},
            [feed(20_000 + 128 * index, 124, past=4) for index in range(16)],
            [feed(1_000 + 256 * index, 256) for index in range(8)],
            {"score": "perplexity"},
        )

    return build


MODELS: dict[str, Builder] = {
    "minilm": minilm,
    "embed": embedder("sentence-transformers/all-MiniLM-L6-v2", BERT_INPUTS, 18, True),
    "rerank": rerank,
    "sst2": sst2,
    "bert": bert,
    "vit": image_model("google/vit-base-patch16-224", 23, True),
    "resnet50": image_model("microsoft/resnet-50", 17, False),
    "whisper": whisper,
    "gpt2": decoder("openai-community/gpt2"),
    "smollm2": decoder("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "e5": embedder("intfloat/e5-small-v2", BERT_INPUTS, 17, False),
    "mpnet": embedder("sentence-transformers/all-mpnet-base-v2", PLAIN_INPUTS, 17, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(MODELS)}")
    args = parser.parse_args()
    if unknown := set(args.names) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    for name in args.names or MODELS:
        folder = args.out / name
        if (folder / "task.json").exists():
            continue
        folder.mkdir(parents=True, exist_ok=True)
        inputs = MODELS[name](Data(args.data), folder / "model.onnx")
        groups = {
            "cases": inputs.cases,
            "calibration": {f"{index:03}": feed for index, feed in enumerate(inputs.calibration)},
            "eval": {f"{index:03}": feed for index, feed in enumerate(inputs.evaluation)},
        }
        for group, feeds in groups.items():
            (folder / group).mkdir(exist_ok=True)
            for stem, feed in feeds.items():
                np.savez(folder / group / f"{stem}.npz", allow_pickle=False, **feed)
        (folder / "task.json").write_text(json.dumps(inputs.task))
        print(f"built {name}", flush=True)


if __name__ == "__main__":
    main()
