"""Speculative decoding beside plain decoding.

    python -m benchmarks.engine.speculation speed --concurrency 1
    python -m benchmarks.engine.speculation step-cost

`speed` serves real prompts with no drafter, with n-grams and with a draft model. All three are
loaded at once and take turns step by step, because a machine's speed drifts by more than they
differ. At concurrency 1 each kind of work is timed apart; above it they share one batch.

`step-cost` needs a GPU and no download. It times a draft-and-verify step against a plain one at
the shapes of Llama-3.1-8B and Llama-3.2-1B. Its weights are random, so it shows no speed-up.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from transformers import AutoTokenizer

from benchmarks.engine.turns import step_in_turn
from benchmarks.harness import (
    SMOLLM_135M,
    SMOLLM_360M,
    argument_parser,
    print_header,
    print_row,
)
from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.kernels.select import find_backends
from gpu_worker.models.loader import load_model
from gpu_worker.models.model import Model
from octavo.bench.presets import SHAPES, write_shape
from octavo_core.protocol.request import Sampling
from tests.support.driving import Answer, Driver, load, random_prompts

WORK = {
    "editing": [
        "Fix the spelling mistakes in this text and change nothing else.\n\nThe harbour was quiet "
        "that morning. Most of the boats had left before dawn, and the few that remaned were tied "
        "up along the eastern wall. An old man sat on a crate, mending a net with slow and "
        "carefull hands. He had lived in the village all his life, and he knew by the colour of "
        "the sky that a storm would arrive befor the evening.",
        "Repeat this note with Tuesday replaced by Friday.\n\nDear all, the library will close "
        "early on Tuesday so that the heating can be repaired. Books that are due on Tuesday may "
        "be returned on the following day without a fine. The reading group will meet in the town "
        "hall instead.",
    ],
    "extraction": [
        "List each order below on its own line, with the customer, the item and the price.\n\n"
        "On Monday, Maria Okafor bought a cast iron frying pan for 34.50 euros. Later, Daniel "
        "Lindqvist ordered a pair of walking boots for 119.00 euros. On Tuesday, Priya Raman paid "
        "12.75 euros for a box of watercolour pencils, and Tomas Herrera took a folding garden "
        "chair for 48.20 euros.",
        "Quote the sentences that mention a date.\n\nThe bridge was opened on 4 May 1932. It is "
        "made of steel and granite. A second deck was added on 19 June 1958. Many people cross it "
        "on foot.",
    ],
    "code": [
        "Rename the variable `total` to `amount` in this function.\n\n```python\n"
        "def invoice(items, tax_rate, discount):\n    total = 0\n    for item in items:\n"
        "        total += item.price * item.quantity\n    if discount > 0:\n"
        "        total -= total * discount\n    total += total * tax_rate\n"
        "    return round(total, 2)\n```",
        "Write a Python function that returns the n-th Fibonacci number.",
    ],
    "open chat": [
        "I have a free weekend and I feel restless. What should I do with it?",
        "Why do you think people enjoy ghost stories?",
    ],
}
LLAMA_1B = SHAPES["llama8b"] | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "tie_word_embeddings": True,
}


@dataclass
class Run:
    answers: list[Answer] = field(default_factory=list)
    seconds: float = 0.0
    prompt_seconds: float = 0.0  # until every request of the first batch has its first token


def race(
    drivers: dict[str, Driver], prompts: Sequence[list[int]], samplings: Sequence[Sampling]
) -> dict[str, Run]:
    """Each driver's queue refills its free rows."""
    runs = {
        name: Run([driver.submit(*pair) for pair in zip(prompts, samplings, strict=True)])
        for name, driver in drivers.items()
    }
    prompting = set(drivers)
    for name, seconds in step_in_turn(drivers):
        run = runs[name]
        run.seconds = seconds
        first_batch = run.answers[: drivers[name].engine.spec.max_num_seqs]
        if name in prompting and all(answer.token_ids for answer in first_batch):
            prompting.remove(name)
            run.prompt_seconds = seconds
    return runs


def report(work: str, runs: dict[str, Run]) -> None:
    """A row for each drafter, with its speed over plain decoding's."""
    plain = runs.pop("plain")
    tokens = sum(len(answer.token_ids) for answer in plain.answers)
    for name, run in runs.items():
        decoding = (plain.seconds - plain.prompt_seconds) / (run.seconds - run.prompt_seconds)
        accepted, drafted = np.sum([(each.accepted, each.drafted) for each in run.answers], axis=0)
        pairs = zip(run.answers, plain.answers, strict=True)
        differ = sum(a.token_ids != b.token_ids for a, b in pairs)
        speeds = f"{plain.seconds / run.seconds:.2f}", f"{decoding:.2f}"
        rate = f"{tokens / plain.seconds:.1f}"
        print_row(work, rate, name, *speeds, f"{accepted} of {drafted}", differ)


def shared_weights() -> Callable[..., Model]:
    """Two copies of the same weights can differ in speed by several percent, so load only one."""
    models: dict[str, Model] = {}

    def load_once(checkpoint: Checkpoint, *rest: Any, **options: Any) -> Model:
        if checkpoint.fingerprint not in models:
            models[checkpoint.fingerprint] = load_model(checkpoint, *rest, **options)
        return models[checkpoint.fingerprint]

    return load_once


def load_drivers(args: argparse.Namespace) -> dict[str, Driver]:
    common = {"device": args.device, "dtype": args.dtype, "block_size": 16, "max_model_len": 512}
    common |= {"max_num_seqs": args.concurrency, "num_gpu_blocks_override": 32 * args.concurrency}
    drafters = {
        "n-gram": {"spec_method": "ngram"},
        "draft model": {"spec_model": args.spec_model, "spec_quantization": args.spec_quantization},
        "plain": {},  # last, so that the shared model is built to undo drafts
    }
    with (
        patch("gpu_worker.startup.parts.load_model", shared_weights()),
        patch("gpu_worker.startup.parts.find_backends", cache(find_backends)),  # they go together
    ):
        return {name: Driver(load(args.model, **common, **how)) for name, how in drafters.items()}


def speed(args: argparse.Namespace) -> None:
    drivers = load_drivers(args)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    stop_ids = frozenset(drivers["plain"].engine.spec.model.eos_ids)

    def serve(texts: Sequence[str], max_tokens: int) -> dict[str, Run]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        # A prompt is decoded greedily the first time, and sampled when it comes again.
        samplings = [
            Sampling(
                max_tokens=max_tokens,
                stop_ids=stop_ids,
                temperature=0.7 if text in texts[:index] else 0.0,
                seed=index,
            )
            for index, text in enumerate(texts)
        ]
        return race(drivers, prompts, samplings)

    serve(["Hello."], max_tokens=1)  # reads the weights in, and caches the system prompt
    speeds = "Plain, tokens a second", "Drafter", "Times plain", "After the prompts"
    print_header("Work", *speeds, "Drafts accepted", "Outputs that differ")
    if args.concurrency == 1:
        for work, texts in WORK.items():
            report(work, serve(texts[:1], args.max_tokens))
    else:
        mixed = [text for texts in zip(*WORK.values(), strict=True) for text in texts]
        batch = [mixed[index % len(mixed)] for index in range(args.requests or args.concurrency)]
        report(
            f"{len(batch)} of all kinds, {args.concurrency} at once", serve(batch, args.max_tokens)
        )


def step_seconds(runner: Any, requests: int, drafts: int, context: int, steps: int = 40) -> float:
    """The median time from the end of one decoding step to the end of the next."""
    driver = Driver(runner, drafts=[drafts])
    prompts = random_prompts([context] * requests, runner.spec.model.vocab_size)
    sampling = Sampling(max_tokens=runner.spec.model.max_model_len - context)
    answers = [driver.submit(prompt, sampling) for prompt in prompts]
    while not all(answer.token_ids for answer in answers):
        driver.step()
    for _ in range(steps):
        driver.step()
    # In the first half the draft model is still reading the prompts.
    settled = driver.results[-steps // 2 :]
    if any(result.drafted.tolist() != [drafts] * requests for result in settled):
        raise SystemExit("The timed steps did not all hold the drafts that were asked for.")
    return statistics.median(result.device_seconds + result.idle_seconds for result in settled)


def step_cost(args: argparse.Namespace) -> None:
    toy = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
    shrink, context = (toy | {"head_dim": 16}, 16) if args.toy else ({}, 1024)
    with TemporaryDirectory() as folder:
        runner = load(
            write_shape(SHAPES["llama8b"] | shrink, Path(folder, "8b")),
            spec_model=str(write_shape(LLAMA_1B | shrink, Path(folder, "1b"))),
            load_format="dummy",
            device="cpu" if args.toy else "cuda",
            dtype="auto",
            block_size=16,
            max_num_seqs=32,
            max_model_len=context + 512,
            num_gpu_blocks_override=4096,
        )
    for requests in (1, 4, 32):
        plain = step_seconds(runner, requests, 0, context)
        ratios = ", ".join(
            f"{drafts}: {step_seconds(runner, requests, drafts, context) / plain:.2f}"
            for drafts in (1, 3, 7)
        )
        print(f"{requests} requests: {plain * 1e3:.2f} ms a plain step; ratio by drafts: {ratios}")


def main() -> None:
    parser = argument_parser(__doc__)
    modes = parser.add_subparsers(required=True)
    real = modes.add_parser("speed")
    real.add_argument("--model", default=SMOLLM_360M)
    real.add_argument("--spec-model", default=SMOLLM_135M)
    real.add_argument("--spec-quantization", default="auto")
    real.add_argument("--device", default="auto")
    real.add_argument("--dtype", default="auto")
    real.add_argument("--concurrency", type=int, default=1)
    real.add_argument("--requests", type=int, help="above concurrency 1; by default, one batch")
    real.add_argument("--max-tokens", type=int, default=96)
    real.set_defaults(run=speed)
    shapes = modes.add_parser("step-cost")
    shapes.add_argument("--toy", action="store_true", help="try the script on a CPU, at toy size")
    shapes.set_defaults(run=step_cost)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
