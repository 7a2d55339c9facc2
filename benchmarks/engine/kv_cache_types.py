"""What a float8 KV cache costs and saves.

    python -m benchmarks.engine.kv_cache_types speed
    python -m benchmarks.engine.kv_cache_types accuracy HuggingFaceTB/SmolLM2-135M-Instruct

`speed` times one layer's attention over each type of cache, with cold caches, as in a model.
`accuracy` compares a model's predictions for a text with those over a float32 cache.
"""

from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.harness import argument_parser
from benchmarks.kernel_speed import BLOCK_SIZE, Bench
from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.ops import AttentionSpec
from gpu_worker.kv_cache.float8 import KV_DTYPES
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.models.loader import load_model
from octavo_core.settings.worker import WorkerSettings
from tests.support.backends import fastest_ops
from tests.support.paged import make_batch

FLOAT8 = ("fp8_e4m3", "fp8_e5m2")
HEADS = {"SmolLM2-135M": (9, 3, 64), "Llama-3.1-8B": (32, 8, 128)}
BATCHES = ((1, 8192, 1), (1, 32_768, 1), (16, 2048, 1), (1, 2048, 512))  # requests, context, new


def speed(device: torch.device) -> Table:
    bench = Bench(device)
    table = Table("Heads of", "Requests x context", "float32", "bfloat16", *FLOAT8, title="µs")
    for name, heads in HEADS.items():
        bench.sizes = replace(bench.sizes, heads=heads)
        for requests, context, new in BATCHES:
            queries, cache, batch = bench.paged([context] * requests, new)
            times = []
            for dtype in (torch.float32, torch.bfloat16, *map(KV_DTYPES.get, FLOAT8)):
                narrow = dtype.itemsize == 1
                scales = ((1.0,) * cache.kv_heads,) * 2 if narrow else None
                spec = KVCacheSpec(cache.kv_heads, cache.head_dim, dtype, scales=scales)
                layout = BlockLayout([spec], [0], BLOCK_SIZE)
                [own] = KVPool(layout, len(cache.keys), bench.ops, device).caches
                own.keys.copy_(cache.keys)
                own.values.copy_(cache.values)
                given = (queries if narrow else queries.to(dtype), own, batch, AttentionSpec(0.1))
                times.append(bench.seconds(lambda given=given: bench.ops.attention(*given)))
            work = f"{requests} x {context:,}" + (f", {new} new" if new > 1 else "")
            table.add_row(name, work, *(f"{each * 1e6:,.0f}" for each in times))
    return table


def accuracy(device: torch.device, name: str, text: str, count: int) -> Table:
    checkpoint, ops = open_checkpoint(name, WorkerSettings()), fastest_ops(device)
    ids = AutoTokenizer.from_pretrained(checkpoint.tokenizer_folder)(text).input_ids
    tokens = torch.tensor(ids[:count], dtype=torch.int32, device=device)
    batch = replace(make_batch([], [(len(tokens),) * 2], device=device), token_ids=tokens)

    def predict(kind: str) -> tuple[Tensor, list]:
        place = device, torch.float32, Group.single(), len(tokens)
        model = load_model(checkpoint, ops, *place, kv_dtype=KV_DTYPES[kind])
        layout = BlockLayout(model.cache_specs, [0] * len(model.cache_specs), BLOCK_SIZE)
        caches = KVPool(layout, batch.block_tables.shape[1], ops, device).caches
        return model.logits(model.forward(batch, caches).hidden[:-1]).log_softmax(-1), caches

    exact, caches = predict("auto")
    written = batch.slot_mapping // BLOCK_SIZE, slice(None), batch.slot_mapping % BLOCK_SIZE
    key, value = (
        max(float(getattr(cache, part)[written].abs().max()) for cache in caches)
        for part in ("keys", "values")
    )
    title = f"{name}, {len(tokens):,} tokens. Largest key {key:.0f}, largest value {value:.0f}"
    table = Table("Cache", "Perplexity", "KL divergence", "Same first choice", title=title)
    for kind in ("auto", *FLOAT8):
        own = exact if kind == "auto" else predict(kind)[0]
        perplexity = (-own.gather(1, tokens[1:, None].long()).mean()).exp()
        divergence = (exact.exp() * (exact - own)).sum(1).mean()
        same = (own.argmax(1) == exact.argmax(1)).float().mean()
        table.add_row(kind, f"{perplexity:.3f}", f"{divergence:.4f}", f"{same:.1%}")
    return table


@torch.inference_mode()
def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("speed")
    compare = commands.add_parser("accuracy")
    compare.add_argument("model")
    compare.add_argument("--text", type=Path, help="by default, part of Python's reference manual")
    compare.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    torch.manual_seed(0)
    device = torch.device(args.device)
    if args.command == "speed":
        table = speed(device)
    else:
        text = args.text.read_text() if args.text else topics["execmodel"]
        table = accuracy(device, args.model, text, args.tokens)
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
