"""Looks for the stored weight that made a model's logits NaN or infinite. It may read them all."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse
from pathlib import Path

import numpy as np
import torch
from gguf import dequantize
from safetensors import safe_open

from gpu_worker.checkpoint.gguf.file import open_gguf
from gpu_worker.checkpoint.weights import FLOATS, is_harmless


def blame_weights(files: Sequence[Path]) -> str | None:
    """The error, if a weight is the cause."""
    for file in files:
        for name in (_in_safetensors if file.suffix == ".safetensors" else _in_gguf)(file):
            return (
                "The model's logits are not finite, because a weight holds NaN or infinity: "
                f"{name} in {file}."
            )
    return None


def _in_safetensors(file: Path) -> Iterator[str]:
    with safe_open(file, "pt") as stored:
        for name in filterfalse(is_harmless, stored.keys()):
            if name.endswith(("input_scale", "input_global_scale")):  # which nothing uses
                continue
            tensor = stored.get_tensor(name)
            if tensor.dtype == torch.float8_e4m3fn:
                tensor = tensor.half()
            if tensor.dtype in FLOATS and not tensor.isfinite().all():
                yield name


def _in_gguf(path: Path) -> Iterator[str]:
    file = open_gguf(path)
    for tensor in file.tensors.values():
        # A stack is read one expert at a time.
        step = tensor.bytes // (tensor.shape[0] if len(tensor.shape) > 2 else 1)
        for start in range(tensor.start, tensor.start + tensor.bytes, step):
            with np.errstate(invalid="ignore"):
                if not np.isfinite(dequantize(file.read(start, step), tensor.type)).all():
                    yield tensor.name
