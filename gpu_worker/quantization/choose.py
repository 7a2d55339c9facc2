"""Decides in which format a model is loaded, from its checkpoint and `--quantization`."""

from gpu_worker.checkpoint.checkpoint import Checkpoint, require_native
from gpu_worker.quantization.format import Format
from gpu_worker.quantization.formats import format_of
from gpu_worker.quantization.method import LinearMethod
from gpu_worker.quantization.quantized import QuantizedMethod
from gpu_worker.quantization.random import RandomFormat
from gpu_worker.quantization.rounding import FORMS, Rounding
from gpu_worker.quantization.unquantized import UnquantizedMethod
from octavo_core.errors import StartupError


def choose_format(checkpoint: Checkpoint, wanted: str | None = None) -> Format | None:
    """None for floats. A checkpoint that is quantised says how, and is never rounded again."""
    stored = format_of(checkpoint)
    # A GGUF file may hold only floats. The forms of other files take seconds to list.
    chosen = None if stored and checkpoint.gguf and not stored.forms else stored
    if wanted in FORMS and not chosen:
        chosen = Rounding(wanted)
    elif wanted and not stored:
        raise StartupError(
            f"--quantization {wanted} is for a checkpoint that is stored that way, and this one "
            f"holds floats; those can be rounded to {' or '.join(FORMS)}."
        )
    elif wanted in FORMS and chosen and all(form.element != wanted for form in chosen.forms):
        raise StartupError(
            f"The checkpoint is already quantised with {chosen.name}, so leave out --quantization."
        )
    if chosen:
        require_native(checkpoint.config, chosen.name)
    if chosen is stored and chosen and not checkpoint.weight_files:
        return RandomFormat(chosen)
    return chosen


def method_of(format: Format | None) -> LinearMethod:
    return QuantizedMethod(format) if format else UnquantizedMethod()
