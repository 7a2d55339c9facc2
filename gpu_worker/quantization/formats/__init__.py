"""The formats that quantised checkpoints come in. Each reads its tensors into one common form."""

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.quantization.format import Format


def format_of(checkpoint: Checkpoint) -> Format | None:
    """None if all its weights are floats."""
    return None
