"""Builds one rank's part of a checkpoint's model on a device."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.config import DecoderConfig
from gpu_worker.checkpoint.gguf.weights import GGUFWeights
from gpu_worker.checkpoint.tensor_names import decoder_name, text_name
from gpu_worker.checkpoint.weights import DummyWeights, StoredWeights, Weights
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.ops import Ops
from gpu_worker.kv_cache.float8 import CacheStorage
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.lora.slots import LoRASlots
from gpu_worker.models.decoder import Decoder
from gpu_worker.models.model import Model
from gpu_worker.platform.device import is_out_of_memory
from gpu_worker.platform.heap import return_freed_memory
from gpu_worker.quantization.choose import choose_format, method_of
from gpu_worker.quantization.format import Format
from octavo_core.errors import StartupError

logger = logging.getLogger(__name__)


def load_model(
    checkpoint: Checkpoint,
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    group: Group,
    max_context: int | None = None,
    quantization: str | None = None,
    max_drafts: int = 0,
    kv_dtype: torch.dtype | None = None,
    lora: LoRASlots | None = None,
) -> Model:
    """The model will take positions below `max_context`, by default all that it was made for."""
    config, started = checkpoint.config, time.monotonic()
    format = choose_format(checkpoint, quantization)
    _log_start(checkpoint, format)
    storage = CacheStorage.of(checkpoint, kv_dtype)
    model: Model
    with explaining_lack_of_memory(device):
        if isinstance(config, DecoderConfig):
            build = LayerBuilder(
                config=config,
                weights=decoder_weights(checkpoint, device, dtype),
                method=method_of(format),
                ops=ops,
                group=group,
                max_context=max_context or config.max_context,
                max_drafts=max_drafts,
                storage=storage,
                lora=lora,
                pooling=checkpoint.pooling,
            )
            model = Decoder(build)
        else:
            # Imported late: it takes seconds, which the native families are spared.
            from gpu_worker.models.transformers_backend import load_transformers_backend

            model = load_transformers_backend(checkpoint, ops, device, dtype)
            if kv_dtype:
                model.store_as(storage, open_weights(checkpoint.weight_files, device, dtype))
    return_freed_memory()
    logger.info("Loaded the weights in %.1f s.", time.monotonic() - started)
    return model


@contextmanager
def explaining_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            f"The weights do not fit in the memory of {device}; free some, or spread the model "
            f"with --tensor-parallel-size or --pipeline-parallel-size."
        ) from error


def _log_start(checkpoint: Checkpoint, format: Format | None) -> None:
    kind = "the" if checkpoint.weight_files else "random"
    how = f" ({format.name})" if format else ""
    logger.info("Loading %s weights of a %s model%s.", kind, checkpoint.config.model_type, how)


def decoder_weights(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Weights:
    if checkpoint.gguf and checkpoint.weight_files:
        return GGUFWeights(checkpoint.gguf, device, dtype)
    return open_weights(checkpoint.weight_files, device, dtype, decoder_name)


def open_weights(
    files: Sequence[Path],
    device: torch.device,
    dtype: torch.dtype,
    rename: Callable[[str], str] = text_name,
) -> Weights:
    return StoredWeights(files, device, dtype, rename) if files else DummyWeights(device, dtype)
