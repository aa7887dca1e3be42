"""Whole models with random weights."""

from pathlib import Path

import numpy as np
from graphs import RANDOM, Feed, Graph

VOCABULARY = 30522
BERT = {"width": 768, "heads": 12, "layers": 12}
MINILM = {"width": 384, "heads": 12, "layers": 6}


class Layers:
    def __init__(self, graph: Graph, width: int, heads: int) -> None:
        self.graph, self.width, self.heads = graph, width, heads

    def linear(self, x: str, depth: int, columns: int) -> str:
        product = self.graph.op("MatMul", x, self.graph.random(depth, columns, spread=0.03))
        return self.graph.op("Add", product, self.graph.random(columns, spread=0.02))

    def norm(self, x: str) -> str:
        weight, shift = self.graph.random(self.width, spread=0.1, mean=1), self.graph.random(self.width, spread=0.1)
        return self.graph.op("LayerNormalization", x, weight, shift)

    def cut(self, x: str, heads: int, order: tuple[int, ...] = (0, 2, 1, 3)) -> str:
        size = self.width // self.heads
        split = self.graph.op("Reshape", self.linear(x, self.width, heads * size), self.graph.sizes(0, 0, heads, size))
        return self.graph.op("Transpose", split, perm=order)

    def merge(self, x: str) -> str:
        tokens = self.graph.op("Transpose", x, perm=(0, 2, 1, 3))
        return self.linear(self.graph.op("Reshape", tokens, self.graph.sizes(0, 0, self.width)), self.width, self.width)

    def attention(self, x: str, mask: str | None) -> str:
        op = self.graph.op
        q, k, v = self.cut(x, self.heads), self.cut(x, self.heads, (0, 2, 3, 1)), self.cut(x, self.heads)
        scores = op("Mul", op("MatMul", q, k), self.graph.constant((self.width // self.heads) ** -0.5))
        return self.merge(op("MatMul", op("Softmax", op("Add", scores, mask) if mask else scores), v))

    def feed_forward(self, x: str) -> str:
        hidden = self.graph.op("Gelu", self.linear(x, self.width, 4 * self.width))
        return self.linear(hidden, 4 * self.width, self.width)


def tokens(batch: int, length: int, masked: bool) -> Feed:
    feed: Feed = {"input_ids": RANDOM.integers(0, VOCABULARY, (batch, length))}
    if masked:
        feed["attention_mask"] = (np.arange(length) < RANDOM.integers(1, length + 1, (batch, 1))).astype(np.int64)
    return feed


def encoder(folder: Path, feed: Feed, width: int, heads: int, layers: int) -> Path:
    graph = Graph(folder)
    op, parts, mask = graph.op, Layers(graph, width, heads), None
    length = op("Shape", "input_ids", start=1)
    positions = op("Gather", graph.random(512, width), op("Slice", graph.sizes(*range(512)), graph.sizes(0), length))
    x = parts.norm(op("Add", op("Gather", graph.random(VOCABULARY, width), "input_ids"), positions))
    if "attention_mask" in feed:
        shown = op("Cast", op("Unsqueeze", "attention_mask", graph.sizes(1, 2)), to=1)
        mask = op("Mul", op("Sub", graph.constant(1), shown), graph.constant(np.finfo(np.float32).min))
    for _ in range(layers):
        x = parts.norm(op("Add", parts.attention(x, mask), x))
        x = parts.norm(op("Add", parts.feed_forward(x), x))
    return graph.save(feed, [x], axes=("batch", "sequence"))


def vit(folder: Path) -> tuple[Path, Feed]:
    graph, width, feed = Graph(folder), 384, {"pixels": RANDOM.standard_normal((3, 3, 224, 224), np.float32)}
    op, parts = graph.op, Layers(graph, width, 6)
    patches = op("Conv", "pixels", graph.random(width, 3, 16, 16, spread=0.03), graph.random(width), strides=[16, 16])
    patches = op("Transpose", op("Reshape", patches, graph.sizes(3, width, 196)), perm=(0, 2, 1))
    x = op("Add", op("Concat", graph.random(3, 1, width), patches, axis=1), graph.random(1, 197, width))
    for _ in range(4):
        x = op("Add", x, parts.attention(parts.norm(x), None))
        x = op("Add", x, parts.feed_forward(parts.norm(x)))
    first = op("Gather", parts.norm(x), graph.constant(0, np.int64), axis=1)
    return graph.save(feed, [parts.linear(first, width, 1000)]), feed


def decoder(folder: Path, length: int, past: int) -> tuple[Path, Feed]:
    """In the style of Llama: RMS norms, rotary embedding, grouped heads, a gated block and a KV cache."""
    graph, width, outputs = Graph(folder), 512, []
    op, parts = graph.op, Layers(graph, width, 8)
    feed: Feed = {"ids": RANDOM.integers(0, 4099, (2, length)), "positions": np.tile(past + np.arange(length), (2, 1))}
    feed["mask"] = np.tri(length, past + length, past, np.bool_)
    angles = np.arange(512)[:, None] * 1e4 ** -(np.arange(32) / 32)
    turns = graph.constant(np.cos(angles)), graph.constant(np.sin(angles)), "positions"

    def norm(x: str) -> str:
        return op("RMSNormalization", x, graph.random(width, spread=0.1, mean=1))

    x = op("Gather", graph.random(4099, width), "ids")
    for layer in range(3):
        pasts = {f"{kind}{layer}": RANDOM.standard_normal((2, 2, past, 64), np.float32) for kind in "kv"}
        h, feed = norm(x), feed | pasts
        q, k = (op("RotaryEmbedding", parts.cut(h, heads), *turns) for heads in (8, 2))
        attended, *present = graph.ops(3, "Attention", q, k, parts.cut(h, 2), "mask", *pasts)
        h = norm(x := op("Add", x, parts.merge(attended)))
        gate, up = (op("MatMul", h, graph.random(width, 1408, spread=0.03)) for _ in range(2))
        x = op("Add", x, parts.linear(op("Mul", op("Mul", gate, op("Sigmoid", gate)), up), 1408, width))
        outputs += present
    return graph.save(feed, [parts.linear(norm(x), width, 4099), *outputs]), feed
