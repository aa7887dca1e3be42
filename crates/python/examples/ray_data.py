"""Embed a file of texts, one a line, with Ray Data, and write the vectors as Parquet.

python ray_data.py MODEL.qf tokenizer.json TEXTS.txt OUT_FOLDER
"""

import sys
from typing import Any

import numpy as np
import qfuse
import ray
from numpy.typing import NDArray
from tokenizers import Tokenizer

Batch = dict[str, NDArray[Any]]


class Embedder:
    def __init__(self, session: qfuse.InferenceSession, tokenizer: Tokenizer) -> None:
        self.session, self.tokenizer = session, tokenizer

    def __call__(self, batch: Batch) -> Batch:
        rows = self.tokenizer.encode_batch(list(batch["text"]))
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        feed = {
            port.name: np.array([getattr(row, fields[port.name]) for row in rows]) for port in self.session.get_inputs()
        }
        return batch | {"vector": self.session.run(None, feed)[0]}


def main(model: str, tokenizer_file: str, texts: str, output: str) -> None:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    # A session pickles with its weights, so the other machines need no copy of the file.
    session = qfuse.InferenceSession(model, threads=1)
    workers = ray.data.ActorPoolStrategy(min_size=1)
    vectors = ray.data.read_text(texts).map_batches(
        Embedder, fn_constructor_args=(session, tokenizer), batch_size=32, num_cpus=1, compute=workers
    )
    vectors.write_parquet(output)


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    main(*sys.argv[1:])
