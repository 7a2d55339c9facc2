"""What each form of weights costs and loses, on a real model on the CPU. Linux only.

    python -m benchmarks.engine.quantized_forms FOLDER [--rows Q8_0 int8 ...] [--no-speed]

FOLDER keeps the checkpoints from one run to the next; all of them take 5 GB. llama-quantize and
llama-perplexity come from PATH or from `scripts/fetch_tools.sh --slow`.

The text is the prose of the Python Language Reference, by the Python Software Foundation, which
comes with Python as `pydoc_data.topics`. It is scored as llama-perplexity scores: in chunks of 512
tokens, of which the first half is only context. No tool here is given calibration data.
"""

import math
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
import tokenizers
import torch
from safetensors import safe_open

from benchmarks.engine.gguf_models import REAL, gguf_file
from benchmarks.harness import (
    MIB,
    argument_parser,
    exactly,
    in_new_process,
    memory_bytes,
    print_header,
    print_row,
)
from gpu_worker.checkpoint.checkpoint import Checkpoint, open_checkpoint
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import Ops
from gpu_worker.kv_cache.float8 import kv_dtype_of
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.models.loader import load_model
from gpu_worker.models.model import Model
from gpu_worker.platform.heap import return_freed_memory
from octavo import LLM
from octavo_core.settings.worker import WorkerSettings
from tests.support.backends import fastest_ops
from tests.support.programs import find_program
from tests.support.services import as_flags

CPU, CHUNK, BLOCK = torch.device("cpu"), 512, 16
REFERENCE = "16-bit"
FLAGS = {
    REFERENCE: {},
    "kv-fp8": {"kv_cache_dtype": "fp8"},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
}
GGUF = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0")
# Presets of compressed-tensors. Groups of 128 do not divide SmolLM2's rows.
COMPRESSED = {
    "FP8_BLOCK": {},
    "W4A16": {"group_size": 64},
    "MXFP4A16": {},
    "NVFP4A16": {},
}
ROWS = (*FLAGS, *GGUF, *COMPRESSED)
COLUMNS = {
    "packed": ("Packed, MiB", "{:.0f}"),
    "resident": ("Resident / packed", "{:.2f}"),
    "peak": ("Peak while loading, MiB", "{:.0f}"),
    "decode": ("Decode, tokens/s", "{:.1f}"),
    "prefill": ("Prefill, tokens/s", "{:.0f}"),
    "kl": ("KL", "{:.4f}"),
    "agreement": ("Same top token", "{:.1%}"),
    "perplexity": ("Perplexity", "{:.3f}"),
    "llama": ("llama.cpp's", "{:.3f}"),
}


def prose() -> str:
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    plain = (" ".join(p.split()) for p in paragraphs if p[:1].isalpha() and len(p) > 200)
    return "\n\n".join(dict.fromkeys(plain))[:100_000]


def checkpoint_of(folder: Path, model: str, row: str) -> str:
    if row in FLAGS:
        return REAL[model]
    if row in GGUF:
        return str(gguf_file(folder, model, row))
    if not (path := folder / f"{model}-{row}").exists():
        from tests.support.quantizers import compressed_tensors, scheme

        source = open_checkpoint(REAL[model], WorkerSettings()).folder
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            pair = compressed_tensors(source, drafts, scheme(row, **COMPRESSED[row]))
            shutil.move(pair.quantised, path)
    return str(path)


def packed_bytes(checkpoint: Checkpoint, rounded: bool) -> int:
    """Those of the file's tensors. Rounding leaves a byte a weight, and a float32 an output."""
    if checkpoint.gguf:
        return sum(tensor.bytes for tensor in checkpoint.gguf.file.tensors.values())
    total = 0
    for file in checkpoint.weight_files:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118 (it is no dict)
                tensor = stored.get_tensor(name)
                if rounded and tensor.ndim == 2 and ".layers." in name:
                    total += tensor.numel() + 4 * len(tensor)
                else:
                    total += tensor.nbytes
    return total


def load_and_score(model: str, flags: dict, tokens: np.ndarray, reference: Path) -> dict:
    """The first to be scored leaves its log-probabilities in `reference`."""
    settings = WorkerSettings(**flags)
    checkpoint, ops = open_checkpoint(model, settings), fastest_ops(CPU)
    return_freed_memory()  # as loading will, which must not count in its favour
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, anonymous = memory_bytes("VmRSS"), memory_bytes("RssAnon")
    place = ops, CPU, torch.float32, Group.single(), CHUNK
    loaded = load_model(checkpoint, *place, settings.quantization, kv_dtype=kv_dtype_of(settings))
    peak, resident = memory_bytes("VmHWM") - before, memory_bytes("RssAnon") - anonymous
    files = {str(file.resolve()) for file in checkpoint.weight_files}
    resident += sum(each.rss for each in psutil.Process().memory_maps() if each.path in files)
    packed = packed_bytes(checkpoint, bool(settings.quantization))

    ours = torch.cat(list(log_probabilities(loaded, ops, torch.from_numpy(tokens))))
    if not reference.exists():
        torch.save(ours, reference)
    theirs = torch.load(reference, mmap=True)
    following = torch.from_numpy(tokens)[:, CHUNK // 2 + 1 :].reshape(-1, 1).long()
    return {
        "packed": packed / MIB,
        "resident": resident / packed,
        "peak": peak / MIB,
        "kl": float((theirs.exp() * (theirs - ours)).sum(1).mean()),
        "agreement": float((ours.argmax(1) == theirs.argmax(1)).float().mean()),
        "perplexity": math.exp(-ours.gather(1, following).mean()),
    }


@torch.inference_mode()
def log_probabilities(model: Model, ops: Ops, chunks: torch.Tensor) -> Iterator[torch.Tensor]:
    specs, places = model.cache_specs, torch.arange(CHUNK, dtype=torch.int32)
    pool = KVPool(BlockLayout(specs, [0] * len(specs), BLOCK), CHUNK // BLOCK, ops, CPU)
    for chunk in chunks:
        batch = ForwardBatch(
            token_ids=chunk,
            positions=places,
            slot_mapping=places.long(),
            query_start_loc=torch.tensor([0, CHUNK], dtype=torch.int32),
            seq_lens=torch.tensor([CHUNK], dtype=torch.int32),
            block_tables=places[None, : CHUNK // BLOCK],
            rows=places[:1],
            num_decodes=0,
            decode_tokens=0,
            max_decode_len=1,
            prefill_lens=(CHUNK,),
            max_context=CHUNK,
        )
        hidden = model.forward(batch, pool.caches).hidden
        yield model.logits(hidden[CHUNK // 2 : -1]).log_softmax(1)


def speeds(model: str, flags: dict, tokens: np.ndarray) -> dict:
    """Of one request, at the better of two tries: a chunk as a prompt, and 64 tokens after 32."""
    sizes = {"max_model_len": 2 * CHUNK, "num_gpu_blocks_override": 128, "max_num_seqs": 1}
    llm = LLM(model, device="cpu", enable_prefix_caching=False, **sizes, **flags)

    def seconds(prompt: int, output: int) -> float:
        given, times = {"prompt_token_ids": tokens[0, :prompt].tolist()}, []
        for _ in range(2):
            started = time.perf_counter()
            llm.generate(given, exactly(output), use_tqdm=False)
            times.append(time.perf_counter() - started)
        return min(times)

    return {"decode": 64 / (seconds(32, 65) - seconds(32, 1)), "prefill": CHUNK / seconds(CHUNK, 1)}


def llama_perplexity(model: str, tokens: np.ndarray, scratch: Path) -> float:
    """The file that it saves begins with its tokens, which must be ours."""
    text, saved = scratch / "text", scratch / "logits"
    text.write_text(prose())
    flags = {"model": model, "file": text, "ctx_size": CHUNK, "chunks": len(tokens)}
    flags |= {"threads": torch.get_num_threads(), "save_all_logits": saved}
    command = [find_program("llama-perplexity"), "--no-escape", *as_flags(flags)]
    said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")
    if not np.array_equal(np.fromfile(saved, np.int32, tokens.size, offset=20), tokens.ravel()):
        raise SystemExit("llama.cpp cut the text into other tokens.")
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", said)[0])


def measure(model: str, row: str, tokens: np.ndarray, scratch: Path, speed: bool) -> dict:
    flags = FLAGS.get(row, {})
    found = load_and_score(model, flags, tokens, scratch / "reference")
    if speed:
        found |= speeds(model, flags, tokens)
    if row in GGUF:
        found["llama"] = llama_perplexity(model, tokens, scratch)
    return found


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=REAL, default="smollm2-360m")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CHUNK} tokens")
    parser.add_argument("--no-speed", action="store_true", help="for a machine that is not quiet")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    source = open_checkpoint(REAL[args.model], WorkerSettings()).folder
    ids = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(prose()).ids
    if not 1 < args.chunks <= len(ids) // CHUNK:
        parser.error(f"--chunks must be from 2 to {len(ids) // CHUNK}")
    tokens = np.array(ids[: args.chunks * CHUNK], np.int32).reshape(-1, CHUNK)
    print_header("Form", *(title for title, _ in COLUMNS.values()))
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        for row in dict.fromkeys([REFERENCE, *args.rows]):
            model = checkpoint_of(args.folder, args.model, row)
            found = in_new_process(measure, model, row, tokens, Path(scratch), not args.no_speed)
            cells = (
                f.format(found[key]) if key in found else "" for key, (_, f) in COLUMNS.items()
            )
            print_row(row, *cells)


if __name__ == "__main__":
    main()
