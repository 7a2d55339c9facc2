"""What an adapter is checked against in its base's checkpoint."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.config import AttentionConfig, DecoderConfig
from gpu_worker.checkpoint.tensor_names import EMBEDDING, HEAD
from gpu_worker.lora.peft_weights import Stored, TableRows
from gpu_worker.models.loader import decoder_weights
from gpu_worker.quantization.choose import choose_format
from gpu_worker.quantization.format import StoredMatrix
from octavo_core.errors import StartupError

ROWS_AT_ONCE = 4096  # a table is read beside a full KV pool, and in float32 may take gigabytes


def stored_base(checkpoint: Checkpoint) -> Stored:
    config = checkpoint.config
    assert isinstance(config, DecoderConfig)
    unread = {
        f"model.layers.{index}.{mixer.module}.{part}_proj"
        for index, mixer in enumerate(config.mixers)
        if isinstance(mixer, AttentionConfig) and mixer.kv_source is not None
        for part in "kv"
    }
    scales = config.model_type.startswith(("gemma3", "gemma4"))
    return Stored(partial(_read_table, checkpoint, config), unread, scales)


def _read_table(checkpoint: Checkpoint, config: DecoderConfig, module: str) -> Iterator[TableRows]:
    names = (module, EMBEDDING, HEAD) if config.tied_embeddings else (module,)
    shape = config.vocab_size, config.hidden_size
    with suppress(StartupError, OSError):  # its file has gone
        weights = decoder_weights(checkpoint, torch.device("cpu"), torch.float32)
        if (name := next(filter(weights.has_matrix, names), None)) is None:
            return
        format = choose_format(checkpoint)
        for first in range(0, config.vocab_size, ROWS_AT_ONCE):
            rows = range(config.vocab_size)[first : first + ROWS_AT_ONCE]
            if format and (matrix := format.read(StoredMatrix(name, *shape, rows), weights)):
                yield TableRows(first, matrix.dequantize(), quantized=True)
            else:
                floats = weights.read_floats(f"{name}.weight", shape, rows)
                yield TableRows(first, floats, quantized=False)
