"""Measure executables of the zoo's text models: size, first answer, agreement with Python, and memory under load.

    python benches/service.py --zoo ZOO --data DATA [--qfuse COMMAND] [CHECK ...]

ZOO and DATA are those of models/zoo.py. The executables are kept under ZOO/executables. It needs Linux.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

REPOS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
REQUESTS = 100_000
MALFORMED = [
    b'{"id": 0, "text": "cut off',
    b"\xff\xfe not text",
    b'{"text": 5}',
    b'{"inputs": {"input_ids": [[1, 2], [3]]}}',
    b'{"inputs": {"input_ids": [[999999]], "attention_mask": [[1]], "token_type_ids": [[0]]}}',
    b"[" * 5000,
    b'{"text": "' + b"long " * 60_000 + b'"}',
]


def executable(name: str, arguments: argparse.Namespace) -> Path:
    """In int8, with its `.qf` beside it."""
    folder, model = Path(arguments.zoo.resolve(), "executables", name), arguments.zoo / name
    program = folder / name
    if not program.with_suffix(".qf").exists():
        from transformers import AutoConfig, AutoTokenizer

        for kind in (AutoConfig, AutoTokenizer):
            kind.from_pretrained(REPOS[name]).save_pretrained(folder)
        options = ["--quantize", "int8", "--calibration", model / "calibration", "--tokenizer", folder]
        subprocess.check_call([arguments.qfuse, "compile", model / "model.onnx", "-o", f"{program}.qf", *options])
    subprocess.check_output([arguments.qfuse, "compile", f"{program}.qf", "-o", program, "--executable"])
    return program


def sentences(arguments: argparse.Namespace) -> list[str]:
    return [line.split("\t")[0] for line in (arguments.data / "sst2-dev.tsv").read_text().splitlines()]


def start(arguments: argparse.Namespace) -> None:
    program, times = executable("embed", arguments), []
    with tempfile.TemporaryDirectory() as empty:
        for _ in range(21):
            begun = time.perf_counter()
            subprocess.check_output([program, "run", "--text", "a fine film"], env={}, cwd=empty)
            times.append(1e3 * (time.perf_counter() - begun))
    size, model = program.stat().st_size, program.with_suffix(".qf").stat().st_size
    print(f"embed: {size / 1e6:.2f} MB, {(size - model) / 1e6:.2f} MB more than its .qf")
    print(f"from start to exit: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")


def labels(arguments: argparse.Namespace) -> None:
    from transformers import pipeline

    program, texts = executable("sst2", arguments), sentences(arguments)
    (file := program.with_name("sentences.txt")).write_text("\n".join(texts))
    got = [
        line.split("\t")[0] for line in subprocess.check_output([program, "run", "-i", file], text=True).splitlines()
    ]
    wanted = [answer["label"] for answer in pipeline("text-classification", REPOS["sst2"])(texts, batch_size=16)]
    same = sum(ours == theirs for ours, theirs in zip(got, wanted, strict=True))
    print(f"sst2: {same} of {len(texts)} labels ({100 * same / len(texts):.2f}%) are those of the Python pipeline")


def request(number: int, words: list[str]) -> bytes:
    rows, length = random.choice([1, 1, 1, 2, 4]), 1 + min(int(random.expovariate(1 / 8)), 120)
    if number % 2:
        texts = [" ".join(random.choices(words, k=random.randint(1, length))) for _ in range(rows)]
        return json.dumps({"id": number, "text": texts}).encode()
    ids = [random.choices(range(30_000), k=length) for _ in range(rows)]
    inputs = {"input_ids": ids, "attention_mask": [[1] * length] * rows, "token_type_ids": [[0] * length] * rows}
    return json.dumps({"id": number, "inputs": inputs}).encode()


def load(arguments: argparse.Namespace) -> None:
    command = [str(executable("embed", arguments)), "serve", "--threads", "1", "--max-request", "200000"]
    words = " ".join(sentences(arguments)).split()
    random.seed(0)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdin and server.stdout and json.loads(server.stdout.readline())["ready"]
        for number in range(1, REQUESTS + 1):
            is_bad = number % 100 == 50
            server.stdin.write((random.choice(MALFORMED) if is_bad else request(number, words)) + b"\n")
            server.stdin.flush()
            reply = json.loads(server.stdout.readline())
            assert ("error" in reply) == is_bad and (is_bad or reply["id"] == number), reply
            if number % (REQUESTS // 10) == 0:
                status = dict(line.split(":") for line in Path(f"/proc/{server.pid}/status").read_text().splitlines())
                print(f"after {number} requests: {int(status['VmRSS'].split()[0]) * 1024 / 1e6:.1f} MB", flush=True)
    print(f"exit status {server.returncode}")


def main() -> None:
    checks: dict[str, Callable[[argparse.Namespace], None]] = {"start": start, "labels": labels, "load": load}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--qfuse", default="qfuse")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(checks))
    arguments = parser.parse_args()
    for name in arguments.checks or checks:
        checks[name](arguments)


if __name__ == "__main__":
    main()
