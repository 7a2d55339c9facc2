"""One stream and a mixed queue on a CPU: Octavo through Generate, beside transformers.

    python -m benchmarks.engine.vs_transformers --shape gemma3-270m

Both load one checkpoint of random bfloat16 weights at a published model's shapes, compute in the
same type on the same threads, and take turns. On the queue transformers runs in two ways, and the
faster counts: `generate()` on batches sorted to waste the least padding, and its own continuous
batching, where the model supports that. Every engine has at most 16 requests running.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from benchmarks.engine.turns import (
    DTYPES,
    PREFILL_TOKENS,
    WARM_UP,
    Engine,
    Seconds,
    Servers,
    median_of_best,
    print_seconds,
    take_turns,
)
from benchmarks.harness import argument_parser, print_header, print_row
from octavo.bench.presets import PRESETS
from octavo.bench.workload import Turn, Workload
from octavo_core.errors import OctavoError

SHAPES: dict[str, dict[str, Any]] = {
    "gemma3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32_768,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262_144,
    },
}
BATCH = 16
OCTAVO, GENERATE, CONTINUOUS = "Octavo", "transformers generate()", "transformers continuous"


def write_checkpoint(shape: str, folder: str) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def least_padded(turns: Sequence[Turn]) -> list[list[Turn]]:
    """Batches in order of prompt or of output length, whichever computes fewer tokens."""

    def tokens(batches: list[list[Turn]]) -> int:
        return sum(
            len(batch) * (max(len(t.prompt) for t in batch) + max(t.max_tokens for t in batch))
            for batch in batches
        )

    orders = (sorted(turns, key=lambda t: len(t.prompt)), sorted(turns, key=lambda t: t.max_tokens))
    starts = range(0, len(turns), BATCH)
    return min(([order[at : at + BATCH] for at in starts] for order in orders), key=tokens)


def static_batches(model: Any) -> Engine:
    def run(workload: Workload) -> float:
        batches = least_padded([turn for [turn] in workload.draw()])
        start = time.perf_counter()
        for batch in batches:
            width, steps = max(len(t.prompt) for t in batch), max(t.max_tokens for t in batch)
            ids = torch.tensor([[0] * (width - len(t.prompt)) + t.prompt for t in batch])
            out = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=steps)
            assert out.shape[1] == width + steps
        return time.perf_counter() - start

    return run


def continuous_batches(model: Any) -> Engine:
    sizes = ContinuousBatchingConfig(
        page_size=32, num_blocks=256, max_batch_tokens=PREFILL_TOKENS, max_requests_per_batch=BATCH
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)

    def run(workload: Workload) -> float:
        turns = [turn for [turn] in workload.draw()]
        with model.continuous_batching_context_manager(
            greedy, continuous_batching_config=sizes
        ) as manager:
            start = time.perf_counter()
            for turn in turns:
                manager.add_request(turn.prompt, max_new_tokens=turn.max_tokens)
            left = sum(turn.max_tokens for turn in turns)
            while left:
                result = manager.get_result(timeout=1)
                if result.error if result else not manager.is_running():
                    raise RuntimeError(result.error if result else "its thread ended")
                left -= len(result.generated_tokens) if result and result.is_finished() else 0
            return time.perf_counter() - start

    return run


def start_engines(folder: str, dtype: str, servers: Servers) -> dict[str, Engine]:
    engines = {OCTAVO: servers.octavo(folder, dtype=dtype, max_model_len=4096, max_num_seqs=BATCH)}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    engines[GENERATE] = static_batches(model)
    attention = model.config._attn_implementation
    try:
        (continuous := continuous_batches(model))(WARM_UP)
        engines[CONTINUOUS] = continuous
    except Exception as error:  # it refuses a model in many ways
        print(f"{CONTINUOUS} batching cannot run this model: {error}", file=sys.stderr)
        model.set_attn_implementation(attention)
    return engines


def print_ratios(shape: str, seconds: Seconds) -> None:
    columns, cells = ["Shapes"], [shape]
    for name, runs in seconds.items():
        ours = statistics.median(runs[OCTAVO])
        columns += [f"{name}, seconds", "Times transformers"]
        cells += [f"{ours:.2f}", f"{median_of_best(runs, 'transformers') / ours:.1f}"]
    print_header(*columns)
    print_row(*cells)


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), required=True)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--stream-rounds", type=int, default=3, help="of C1; 0 leaves it out")
    parser.add_argument("--queue-rounds", type=int, default=1, help="of C2; 0 leaves it out")
    parser.add_argument("--requests", type=int, default=PRESETS["C2"].count, help="in the queue")
    args = parser.parse_args()
    if args.requests < 1 or min(args.stream_rounds, args.queue_rounds) < 0:
        parser.error("--requests must be at least 1, and rounds at least 0")
    return args


def main() -> None:
    args = parse_arguments()
    vocabulary = SHAPES[args.shape]["vocab_size"]
    stream = replace(PRESETS["C1"], vocab_size=vocabulary)
    queue = replace(PRESETS["C2"], vocab_size=vocabulary, count=args.requests)
    with TemporaryDirectory(prefix="octavo-bench-") as folder, Servers() as servers:
        write_checkpoint(args.shape, folder)
        engines = start_engines(folder, args.dtype, servers)
        seconds = take_turns(engines, [stream], args.stream_rounds)
        seconds |= take_turns(engines, [queue], args.queue_rounds)
    print_seconds(seconds)
    print_ratios(args.shape, seconds)


if __name__ == "__main__":
    try:
        main()
    except (OctavoError, OSError) as error:
        sys.exit(f"Error: {error}")
