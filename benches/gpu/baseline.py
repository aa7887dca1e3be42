"""One PyTorch baseline in f16: prints a line once it is compiled, and its microseconds once it has read a line.

The time is the median of replays of a CUDA graph, which holds calls on four sets of inputs.
"""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Work = tuple[Callable[..., Any], Callable[[], list[Tensor]]]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def encoder(width: int, heads: int, layers: int, batch: int, length: int) -> Work:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    config = BertConfig(**sizes, num_hidden_layers=layers, attn_implementation="sdpa")
    model = BertModel(config, add_pooling_layer=False).cuda().half().eval()

    # Calling the two stages keeps the model from building a dense mask, which would slow its attention.
    def forward(ids: Tensor) -> Any:
        return model.encoder(model.embeddings(input_ids=ids)).last_hidden_state

    return compiled(forward), lambda: [torch.randint(1, config.vocab_size, (batch, length), device="cuda")]


def attention(*shape: int) -> Work:
    def attend(*operands: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*operands)

    return attend, lambda: [random(*shape) for _ in range(3)]


def per_token(variant: str, tokens: int, width: int) -> Work:
    def codes(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-8) / 127
        return (x / scale).round().clamp(-127, 127).to(torch.int8), scale

    def kernel(x: Tensor, other: Tensor, weight: Tensor, shift: Tensor) -> Any:
        if variant == "silu-mul":
            return codes(F.silu(x) * other)
        h = x + other
        return h, codes(
            F.layer_norm(h, (width,), weight, shift) if variant == "layer" else F.rms_norm(h, (width,), weight, 1e-5)
        )

    return compiled(kernel), lambda: [random(tokens, width), random(tokens, width), random(width), random(width)]


def compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True)


def work(kind: str, sizes: list[int]) -> Work:
    if kind == "copy":
        return Tensor.copy_, lambda: [random(sizes[0] // 2) for _ in range(2)]
    return (
        encoder(*sizes) if kind == "encoder" else attention(*sizes) if kind == "attention" else per_token(kind, *sizes)
    )


def microseconds(run: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(1e3 * start.elapsed_time(end))


with torch.no_grad():
    function, make = work(sys.argv[1], [int(size) for size in sys.argv[2:]])
    sets, graph = [make() for _ in range(4)], torch.cuda.CUDAGraph()

    def calls() -> list[Any]:
        return [function(*inputs) for inputs in sets]

    calls()
    with torch.cuda.graph(graph):
        outputs = calls()
    print("ready", flush=True)
    input()
    # Outside a graph, a copy runs on the multiprocessors, which are faster than the copy engine.
    print(statistics.median(microseconds(calls if sys.argv[1] == "copy" else graph.replay) for _ in range(11)) / 4)
