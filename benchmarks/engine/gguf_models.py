"""Writes GGUF files for other benchmarks, and has llama-quantize round them.

    python -m benchmarks.engine.gguf_models FOLDER --model smollm2-360m --types BF16 F16 Q8_0

llama-quantize comes from PATH or from `scripts/fetch_tools.sh --slow`. A file that is there is
kept. The models of Llama's shapes have random weights and SmolLM2's tokenizer.
"""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import SMOLLM_135M, SMOLLM_360M, argument_parser
from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.checkpoint.hub import fetch_tokenizer
from octavo_core.settings.worker import WorkerSettings
from tests.support.gguf_files import convert, llama_quantize, tokenizer_keys, write_gguf

REAL = {
    "smollm2-135m": SMOLLM_135M,
    "smollm2-360m": SMOLLM_360M,
}
RANDOM = {
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    }
}


def gguf_file(folder: Path, model: str, type: str) -> Path:
    """`type` is BF16, or any that llama-quantize takes."""
    if (path := folder / f"{model}-{type}.gguf").exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    if type != "BF16":
        llama_quantize(gguf_file(folder, model, "BF16"), draft, type, threads=0)
    elif model in REAL:
        convert(open_checkpoint(REAL[model], WorkerSettings()).folder, draft, type)
    else:
        config = RANDOM[model]
        keys = tokenizer_keys(fetch_tokenizer(REAL["smollm2-135m"]), config["vocab_size"])
        write_gguf(draft, config, _random_weights(config), type, keys)
    return draft.rename(path)


def _random_weights(config: dict) -> Iterator[tuple[str, torch.Tensor]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"}
    shapes |= {f"self_attn.{name}_proj": (keys, hidden) for name in "kv"}
    shapes |= {f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = (hidden, inner)
    torch.manual_seed(0)
    yield "model.embed_tokens.weight", 0.02 * torch.randn(config["vocab_size"], hidden)
    yield "model.norm.weight", torch.ones(hidden)
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{name}.weight", torch.ones(hidden)
        for name, shape in shapes.items():
            yield f"model.layers.{layer}.{name}.weight", 0.02 * torch.randn(shape)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=[*REAL, *RANDOM], default="smollm2-135m")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0", "Q4_K_M"])
    args = parser.parse_args()
    for type in args.types:
        print(gguf_file(args.folder, args.model, type), flush=True)


if __name__ == "__main__":
    main()
