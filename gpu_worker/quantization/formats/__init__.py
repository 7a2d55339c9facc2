"""The formats that quantised checkpoints come in. Each reads its tensors into one common form."""

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.quantization.format import Format
from gpu_worker.quantization.formats.gguf import GGUFFormat
from gpu_worker.quantization.formats.safetensors_format import SafetensorsFormat


def format_of(checkpoint: Checkpoint) -> Format | None:
    """None if all its weights are floats."""
    if checkpoint.gguf:
        return GGUFFormat(checkpoint.gguf)
    if not checkpoint.quantization:
        return None
    return SafetensorsFormat(checkpoint.quantization, checkpoint.weight_files)
