"""GGUF files written by the gguf package and by llama.cpp's tools, and their dequantised twins.

Nothing here uses Octavo's reader. `write_gguf` knows only a few families, and llama.cpp's own
converter stands behind `llama_cpp_convert`.
"""

import json
import math
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import edit_weights
from tests.support.programs import ROOT, find_program

TYPES = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
# The package cannot round to these, so they get random bytes: where their float16 scales lie.
_K_SCALES = {TYPES.Q4_K: (0, 2), TYPES.Q5_K: (0, 2), TYPES.Q6_K: (208,)}
_EXPERT = re.compile(r"(model\.layers\.\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_MATRICES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_CONVERT = """
import json, sys
from pathlib import Path
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, gguf
for folder, options in json.loads(sys.argv[2]).items():
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    kind = conversion.get_model_class(name)
    kind.no_mtp = options.pop("no_mtp", False)
    model = kind(Path(folder), gguf.LlamaFileType.ALL_F32, Path(folder + ".gguf"), **options)
    if not Path(folder, "tokenizer_config.json").exists():
        inner = getattr(model, "impl", model)
        inner.set_vocab = lambda: inner.gguf_writer.add_tokenizer_model("none")
    model.write()
"""


def convert(folder, path, type="F32", keys=None):
    """A checkpoint as a GGUF file, with its tokenizer if it has one. See `write_gguf`."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    vocabulary = {}
    if (folder / "tokenizer.json").exists():
        vocabulary = tokenizer_keys(folder, config["vocab_size"])
    tensors = load_file(folder / "model.safetensors")
    return write_gguf(path, config, tensors.items(), type, vocabulary | (keys or {}))


def write_gguf(path, config, tensors, type="F32", keys=None):
    """From a config and (name, tensor) pairs in transformers' format.

    `type` is that of the matrices, or a function from a tensor's name to one. A key whose value is
    None is left out.
    """
    config = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    architecture = ARCHITECTURES[config["model_type"]]
    prefix = gguf.MODEL_ARCH_NAMES[architecture]
    own = {f"{prefix}.{key}": config[name] for name, key in _KEYS.items() if name in config}
    own[f"{prefix}.rope.freq_base"] = float(config["rope_theta"])
    writer = gguf.GGUFWriter(path, prefix, use_temp_file=True)
    for key, value in (own | (keys or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            unsigned = kind == gguf.GGUFValueType.INT32  # llama.cpp insists
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else kind)
    for name, values in _converted(config, tensors, architecture):
        wanted = type(name) if callable(type) else type
        kind = TYPES[wanted if values.ndim > 1 and "gate_inp" not in name else "F32"]
        writer.add_tensor(name, quantized(values.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def quantized(values, kind):
    if kind == TYPES.BF16:  # the same, many times faster
        return torch.from_numpy(values).bfloat16().view(torch.uint8).numpy()
    if kind not in _K_SCALES:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(int(values.flat[0].view(np.uint32)))
    blocks = random.integers(0, 256, (values.size // weights, size), np.uint8)
    typical = {TYPES.Q4_K: 300, TYPES.Q5_K: 600, TYPES.Q6_K: 1400}[kind]
    for at, factor in zip(_K_SCALES[kind], (1, typical / 40), strict=False):
        scales = random.uniform(0.5, 1.5, (len(blocks), 1)) * factor * values.std() / typical
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def _converted(config, tensors, architecture):
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    stacks = defaultdict(dict)
    for name, values in tensors:
        if expert := _EXPERT.fullmatch(name):
            stack = f"{expert[1]}.mlp.experts.{_MATRICES.get(expert[3], expert[3])}.weight"
            stacks[stack][int(expert[2])] = values
            continue
        if architecture == gguf.MODEL_ARCH.LLAMA and re.search("[qk]_proj", name):
            halves = values.unflatten(0, (-1, 2, dim // 2)).unbind(1)
            values = torch.stack(halves, dim=2).flatten(0, 2)  # rope turns neighbours there
        if architecture == gguf.MODEL_ARCH.GEMMA2 and name.endswith("norm.weight"):
            values = values.float() + 1
        yield names.get_name(name, (".weight", ".bias")) or name, values
    for name, experts in stacks.items():
        yield names.get_name(name, (".weight",)), torch.stack([experts[n] for n in sorted(experts)])
    if config.get("rope_type") == "llama3":
        frequencies = config["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        turns = frequencies * config["original_max_position_embeddings"] / (2 * math.pi)
        low, high = config["low_freq_factor"], config["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        yield "rope_freqs.weight", 1 / (kept + (1 - kept) / config["factor"])


def tokenizer_keys(folder, size, pre="smollm"):
    """Those of a byte-level BPE, padded to `size` tokens."""
    definition, settings = (
        json.loads((Path(folder) / f"{name}.json").read_text())
        for name in ("tokenizer", "tokenizer_config")
    )
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for token, index in definition["model"]["vocab"].items():
        tokens[index], kinds[index] = token, gguf.TokenType.NORMAL
    for added in definition["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"]["merges"]]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges, "add_bos_token": False}
    keys["token_type"] = list(map(int, kinds))
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if token := settings.get(f"{role}_token"):
            keys[f"{key}_token_id"] = tokens.index(token)
    template = {"tokenizer.chat_template": settings.get("chat_template")}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def llama_cpp_source():
    """Its converter and its vocabularies. A missing one fails the test, as a program does."""
    if not (source := ROOT / ".tools/llama.cpp").is_dir():
        pytest.fail(f"{source} is missing; `scripts/fetch_tools.sh --slow` fetches it.")
    return source


def llama_cpp_convert(options_by_folder):
    """Writes FOLDER.gguf in float32 beside each folder, all in one process."""
    given = json.dumps({str(folder): options for folder, options in options_by_folder.items()})
    _run(sys.executable, "-c", _CONVERT, llama_cpp_source(), given)


def llama_quantize(source, path, type, *flags, threads=1):
    """With 0 `threads` it takes all the cores."""
    _run(find_program("llama-quantize"), *flags, source, path, type, threads)
    return Path(path)


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1200:]


def make_weights_distinct(folder):
    """Nudges a float32 checkpoint until a matrix's weight can be told by its value alone."""
    with _all_weights(folder) as values:
        bits = values.view(np.int32)
        order, steps = bits.argsort(), np.arange(len(bits))
        bits[order] = np.maximum.accumulate(bits[order] - steps) + steps
    return folder


def write_dequantized(folder, floats, quantised, twin):
    """A copy of a checkpoint with distinct weights, holding those of the file `quantised`.

    `floats` is the same file in float32. Its values tell where each weight has gone, whatever the
    converter did to names, rows and columns.
    """
    before = {tensor.name: tensor.data for tensor in gguf.GGUFReader(floats).tensors}
    changed = [t for t in gguf.GGUFReader(quantised).tensors if t.tensor_type != TYPES.F32]
    old = np.concatenate([before[tensor.name].ravel() for tensor in changed])
    new = np.concatenate([gguf.dequantize(t.data, t.tensor_type).ravel() for t in changed])
    with _all_weights(shutil.copytree(folder, twin)) as values:
        own, theirs = values.argsort(), old.argsort()
        places = own[np.searchsorted(values[own], old[theirs])]
        assert np.array_equal(values[places], old[theirs])
        values[places] = new[theirs]
    return twin


@contextmanager
def _all_weights(folder):
    """Those of a checkpoint's matrices, end to end. What is changed is saved."""
    stored = load_file(Path(folder) / "model.safetensors")
    matrices = {name: tensor for name, tensor in stored.items() if tensor.ndim > 1}
    values = torch.cat([matrix.flatten() for matrix in matrices.values()])
    yield values.numpy()
    sizes = [matrix.numel() for matrix in matrices.values()]
    pieces = zip(matrices.items(), values.split(sizes), strict=True)
    edit_weights(folder, add={name: new.view_as(old).clone() for (name, old), new in pieces})
