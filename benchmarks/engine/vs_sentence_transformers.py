"""Texts a second through `octavo serve` over HTTP, as a ratio to sentence-transformers.

    python -m benchmarks.engine.vs_sentence_transformers
    python -m benchmarks.engine.vs_sentence_transformers --types float32 int8 --texts 500

The library runs in this process, in float32 and with its defaults, under which it sorts the texts
by length to save padding. The server gets them unsorted, and its time includes the client's. A
reranker scores them all against one query. Each engine takes a round in turn, because a machine's
speed drifts, and the median round counts.
"""

import argparse
import base64
import json
import statistics
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers.utils import logging

from benchmarks.harness import argument_parser, print_header, print_row
from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.kernels.native.build import choose_instruction_set
from octavo_core.protocol.pooling import Task
from octavo_core.protocol.request import Floats
from octavo_core.settings.worker import WorkerSettings
from tests.support.encoders import english_texts
from tests.support.services import Cluster

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
TYPES: dict[str, dict[str, str]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"quantization": "int8"},
}
LIBRARY = "sentence-transformers"
QUERY = "How is an exception raised inside a generator handled?"

Engine = Callable[[list[str]], Floats]


def library(model: str, scores: bool, args: argparse.Namespace) -> Engine:
    how: dict[str, Any] = {"device": args.device, "model_kwargs": {"dtype": torch.float32}}
    each: dict[str, Any] = {"batch_size": args.batch_size, "show_progress_bar": False}
    if not scores:
        return partial(SentenceTransformer(model, **how).encode, **each)
    predict = partial(CrossEncoder(model, **how).predict, **each)
    return lambda texts: predict([(QUERY, text) for text in texts])


def served(url: str, scores: bool, args: argparse.Namespace) -> Engine:
    def post(path: str, **body: object) -> Any:
        data = json.dumps(body | {"truncate_prompt_tokens": -1}).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["data"]

    def call(texts: list[str]) -> list[Any]:
        if scores:
            return [each["score"] for each in post("/v1/score", text_1=QUERY, text_2=texts)]
        data = post("/v1/embeddings", input=texts, encoding_format="base64")
        return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]

    def run(texts: list[str]) -> Floats:
        size = args.texts_per_call
        calls = [texts[at : at + size] for at in range(0, len(texts), size)]
        with ThreadPoolExecutor(args.concurrency) as pool:
            return np.concatenate(list(pool.map(call, calls)))

    return run


def race(
    engines: dict[str, Engine], texts: list[str], rounds: int
) -> dict[str, tuple[float, Floats]]:
    """Each one's texts a second, and its answers."""
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    answers = {name: engine(texts[:32]) for name, engine in engines.items()}  # to warm up
    for name, engine in [*engines.items()] * rounds:
        started = time.perf_counter()
        answers[name] = engine(texts)
        seconds[name].append(time.perf_counter() - started)
    return {
        name: (len(texts) / statistics.median(seconds[name]), answers[name]) for name in engines
    }


def least_cosine(actual: Floats, expected: Floats) -> str:
    if actual.ndim == 1:  # scores have no direction
        return ""
    wide = (torch.from_numpy(each).double() for each in (actual, expected))
    return f"{torch.cosine_similarity(*wide).min():.6f}"


def compare(model: str, texts: list[str], args: argparse.Namespace) -> None:
    pooling = open_checkpoint(model, WorkerSettings()).pooling
    scores = bool(pooling and pooling.spec.task == Task.SCORE)
    flags = {"device": args.device, "max_num_batched_tokens": args.max_num_batched_tokens}
    with Cluster() as cluster:
        servers = {name: cluster.serve(model, **flags, **TYPES[name]) for name in args.types}
        engines = {LIBRARY: library(model, scores, args)}
        engines |= {name: served(x.ready().http_url, scores, args) for name, x in servers.items()}
        results = race(engines, texts, args.rounds)
        for server in servers.values():  # killed, it would leave its services to find that out
            server.process.terminate()
            server.wait()
    baseline, expected = results.pop(LIBRARY)
    for name, (rate, actual) in results.items():
        speeds = f"{baseline:.1f}", name, f"{rate:.1f}", f"{rate / baseline:.2f}"
        errors = f"{abs(actual - expected).max():.1e}", least_cosine(actual, expected)
        print_row(model, *speeds, *errors)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--texts-per-call", type=int, default=100)
    parser.add_argument("--concurrency", type=int, default=2, help="calls in flight")
    parser.add_argument("--batch-size", type=int, default=32, help="of the library")
    parser.add_argument("--max-num-batched-tokens", type=int, help="of the server")
    args = parser.parse_args()
    logging.disable_progress_bar()
    texts = english_texts(args.texts)
    words = [len(text.split()) for text in texts]
    place = choose_instruction_set() if args.device == "cpu" else args.device
    print(
        f"{len(texts)} texts of {min(words)} to {max(words)} words, {statistics.mean(words):.0f} "
        f"on average; {place}, {torch.get_num_threads()} threads."
    )
    speeds = "Library, texts/s", "Type", "Texts/s", "Times its speed"
    print_header("Model", *speeds, "Largest difference", "Least cosine")
    for model in args.model:
        compare(model, texts, args)


if __name__ == "__main__":
    main()
