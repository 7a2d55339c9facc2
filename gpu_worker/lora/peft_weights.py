"""Reads the weights that peft saved, and finds each tensor's place in the model.

A tensor with no place would change the output in peft and not here, so it is refused.
"""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from gpu_worker.checkpoint.tensor_names import EMBEDDING, HEAD, decoder_name
from gpu_worker.kernels.lora import Pair
from gpu_worker.lora.peft_config import AdapterError, PeftConfig, read_config, read_file
from gpu_worker.lora.sources import CONFIG_FILE, WEIGHT_FILES

MAX_WEIGHT_BYTES = 2**34

# What peft, torch.compile and sharded training put around a module's name.
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.)*base_model\.model\.|\b(?:_orig_mod|_\w+_wrapped_module)\."
)
# A state dict that was saved by hand still has peft's name for the adapter.
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WHOLE = re.compile(r"(.+?)(\.base_layer)?\.weight")
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# What transformers calls a module, and what some family's checkpoints do.
_RESPELT = (
    (r"\.shared_experts\.", ".shared_mlp."),
    (r"\.mlp\.gate$", ".block_sparse_moe.gate"),
    (r"\.mlp\.gate$", ".mlp.router.gate"),
    (r"\.router$", ".router.layer"),
)
# Parts of a multimodal model that text never passes through.
_TOWER = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|embed_(vision|audio)|\w+_projector|connector)\."
)


class TableRows(NamedTuple):
    """Some of the base's embedding or head."""

    first: int
    values: Tensor
    quantized: bool


class Stored(NamedTuple):
    """What the base's checkpoint tells, and its layers do not."""

    table: Callable[[str], Iterator[TableRows]]  # by module; nothing if it cannot be read
    unread: Collection[str]  # modules that it may hold, though no token passes through them
    scales_embedding: bool  # within that module, in every release of transformers


@dataclass(frozen=True, slots=True, kw_only=True)
class Base:
    """The whole model, as an adapter is checked against it."""

    modules: Mapping[str, tuple[int, int]]  # the outputs and inputs of each that can be adapted
    dtype: torch.dtype
    max_rank: int
    stored: Stored

    def name_of(self, module: str) -> str:
        """From its name in transformers' model, which the checkpoint may spell otherwise."""
        name = decoder_name(f"{module}.weight").removesuffix(".weight")
        spellings = (name, *(re.sub(theirs, stored, name) for theirs, stored in _RESPELT))
        return next(filter(self.modules.__contains__, spellings), name)


def read_pairs(folder: Path, base: Base) -> dict[str, Pair]:
    """By the model's name for each module."""
    config = read_config(folder)
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by module, as named in training
    for key, tensor in sorted(_read_tensors(folder).items()):
        name = _WRAPPERS.sub("", key)
        if not (found := _FACTOR.fullmatch(name)):
            _check_copy(name, tensor, base)
        elif factors[found[1]].setdefault(found[2], tensor) is not tensor:
            raise AdapterError(f"The adapter holds {name} twice.")
    pairs: dict[str, Pair] = {}
    for module, own in factors.items():
        if len(own) < 2:
            raise AdapterError(f"The adapter has only lora_{next(iter(own))} of {module}.")
        if _TOWER.search(module) and not own["B"].float().any():
            continue  # training on text leaves it at zero, where it adds nothing
        if (name := base.name_of(module)) in base.stored.unread:
            continue
        if name in pairs:
            raise AdapterError(f"The adapter holds {name} under two names.")
        pairs[name] = _checked_pair(module, own["A"], own["B"], config, base)
    if not pairs:
        raise AdapterError("The adapter holds no LoRA weights for this model.")
    _check_depth([module for module in factors if base.name_of(module) in pairs], config, base)
    return pairs


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    name = next((name for name in WEIGHT_FILES if (folder / name).is_file()), WEIGHT_FILES[0])
    data = read_file(folder / name, MAX_WEIGHT_BYTES)
    try:
        if name.endswith(".safetensors"):
            return safetensors.torch.load(data)
        tensors = torch.load(io.BytesIO(data), "cpu", weights_only=True)  # which runs no code
    except Exception as error:  # an unpickler can fail in any way
        raise AdapterError(
            f"{name} is damaged, or holds more than tensors ({type(error).__name__})."
        ) from error
    if not isinstance(tensors, dict) or not all(map(_is_named_tensor, tensors.items())):
        raise AdapterError(f"{name} does not hold tensors by name.")
    return {key: tensor.detach() for key, tensor in tensors.items()}


def _is_named_tensor(item: tuple[object, object]) -> bool:
    key, value = item
    if not (isinstance(key, str) and isinstance(value, Tensor)):
        return False
    # A view may repeat a few stored bytes over any shape.
    dense = value.is_cpu and value.layout == torch.strided
    return dense and value.nbytes <= value.untyped_storage().nbytes()


def _checked_pair(module: str, a: Tensor, b: Tensor, config: PeftConfig, base: Base) -> Pair:
    if (name := base.name_of(module)) not in base.modules:
        raise AdapterError(f"The adapter changes {module:.200}, {_why_not(name)}.")
    if not (config.targets(module) or (config.tied and name in (EMBEDDING, HEAD))):
        raise AdapterError(f"The adapter holds {module}, which its {CONFIG_FILE} does not target.")
    if name == EMBEDDING and base.stored.scales_embedding and not config.versioned:
        raise AdapterError(
            f"The adapter changes {module}, which this model scales, and peft before 0.18 left "
            f"LoRA out of that scale. Its {CONFIG_FILE} has no peft_version, so it is that old."
        )
    rank, (outputs, inputs) = config.rank_of(module), base.modules[name]
    if rank > base.max_rank:
        raise AdapterError(
            f"The adapter has rank {rank} in {module}, and --max-lora-rank is {base.max_rank}."
        )
    if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
        cause = "new tokens or another model" if name in (EMBEDDING, HEAD) else "another model"
        raise AdapterError(
            f"The adapter's A and B for {module} are {list(a.shape)} and {list(b.shape)}, where "
            f"this model and a rank of {rank} call for {[rank, inputs]} and {[outputs, rank]}. It "
            f"may have been trained with {cause}."
        )
    if not (a.is_floating_point() and b.is_floating_point()):
        raise AdapterError(f"The adapter's {module} is {a.dtype} and {b.dtype}, and not floats.")
    pair = Pair(a.float().contiguous(), (b.float() * config.scale_of(module)).contiguous())
    if not all(float(each.abs().max()) <= torch.finfo(base.dtype).max for each in pair):
        raise AdapterError(
            f"The adapter's {module} holds NaN, infinity or a number too large for {base.dtype}."
        )
    return pair


def _why_not(name: str) -> str:
    if ".experts" in name:
        return "and LoRA on experts is not supported"
    if name.endswith(".kv_b_proj"):
        return "which latent attention absorbs into its queries, so LoRA on it is not supported"
    if _TOWER.search(name):
        return "and only a model's text side takes LoRA"
    return "which is not a linear layer of this model. It may have been trained on another"


def _check_copy(name: str, tensor: Tensor, base: Base) -> None:
    """Beside a pair for the embedding or the head, peft saves the base's own matrix."""
    found = _WHOLE.fullmatch(name)
    if not found or (module := base.name_of(found[1])) not in (EMBEDDING, HEAD):
        kind = "a bias" if name.endswith(".bias") else "neither an A nor a B of LoRA"
        raise AdapterError(f"The adapter holds {name:.200}, which is {kind} and is not supported.")
    vocab_size, hidden = base.modules[HEAD]
    if tensor.shape != (vocab_size, hidden):
        raise AdapterError(
            f"The adapter's {name} is {list(tensor.shape)}, and this model's is "
            f"{[vocab_size, hidden]}. New tokens are not supported."
        )
    compared = 0
    for first, own, quantized in base.stored.table(module):
        if quantized and not found[2]:
            break  # it may have been trained, by less than the base was rounded
        if not (_near if quantized else _same)(own, tensor[first : first + len(own)]):
            raise AdapterError(
                f"The adapter's {name} differs from this model's, so it was trained whole or "
                f"belongs to another model. Neither is supported."
            )
        compared += len(own)
    if compared < vocab_size:
        raise AdapterError(
            f"The adapter holds all of {name}, and this model has no floats to compare it with. "
            f"If it was not trained, save the adapter with save_embedding_layers=False."
        )


def _same(own: Tensor, saved: Tensor) -> bool:
    """Either may have been rounded to a narrower float on its way."""
    loaded_as = (torch.float32, torch.bfloat16, torch.float16)
    return torch.equal(saved.to(own.dtype), own) or any(
        torch.equal(own.to(dtype).to(saved.dtype), saved) for dtype in loaded_as
    )


def _near(own: Tensor, saved: Tensor) -> bool:
    """Four bits move a row by a tenth of its length, and a new token's row moves by all of it.

    The rows of unused tokens can be so small that their scales were rounded to zero.
    """
    error, size = (each.square().mean(1).sqrt() for each in (saved.float() - own, own))
    return bool((error <= size / 2 + 1e-4).all())


def _check_depth(modules: list[str], config: PeftConfig, base: Base) -> None:
    """An adapter for a shallower model of the same width fits, but leaves layers out."""
    trained = {}  # a module's name in training, by what follows a layer's number in the model's
    for module in modules:
        if found := _LAYER.fullmatch(base.name_of(module)):
            trained[found[2]] = module
    for name in sorted(base.modules.keys() - set(map(base.name_of, modules))):
        if (found := _LAYER.fullmatch(name)) and found[2] in trained:
            module = re.sub(r"\.\d+\.", f".{found[1]}.", trained[found[2]], count=1)
            if config.targets(module):
                raise AdapterError(
                    f"The adapter's {CONFIG_FILE} targets {module}, but it has no weights for "
                    f"that. It may have been trained on another model."
                )
