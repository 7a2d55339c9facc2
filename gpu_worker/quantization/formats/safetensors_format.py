"""Every quantised checkpoint in safetensors files: a config's schemes, over three readers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from gpu_worker.checkpoint.quantization.scheme import QuantizationConfig, Scheme
from gpu_worker.checkpoint.tensor_names import decoder_name
from gpu_worker.checkpoint.weights import StoredWeights, Weights
from gpu_worker.kernels.quantized import Form, QuantizedMatrix
from gpu_worker.quantization.cutting import NARROWEST_GROUP
from gpu_worker.quantization.format import StoredMatrix
from gpu_worker.quantization.formats.scaled import CODES, SCALES, read_scaled
from gpu_worker.quantization.formats.tensors import SCALE_TYPES, MatrixTensors
from gpu_worker.quantization.formats.words import read_awq, read_gptq

_READERS = {"scaled": read_scaled, "awq": read_awq, "gptq": read_gptq, "gptq_v2": read_gptq}
_SCALES_OF_STACKS = ("proj_scale", "proj_scale_inv", "proj_weight_scale")
# These were calibrated to round a layer's activations. Octavo scales each token for itself.
_FOR_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub"),
    *("activation_scale", "act_scale", "output_scale", "output_zero_point"),
)
# Any of these changes the product, so it must have been read.
_FOR_WEIGHTS = (
    *CODES,
    *SCALES,
    *("weight_zero_point", "weight_g_idx", "weight_global_scale", "weight_scale_2"),
    *("weight_chan_scale", "pre_quant_scale", "qweight", "qzeros", "g_idx"),
)


class SafetensorsFormat:
    def __init__(self, config: QuantizationConfig, files: Sequence[Path] = ()) -> None:
        self.name, self._config, self._files = config.name, config, files

    @cached_property
    def forms(self) -> frozenset[Form]:
        """No config gives the type of its scales, so the files' headers are asked, if any."""
        stored = dict.fromkeys(self._stored_scale_types())
        seen = {scheme for scheme, _ in stored}
        unseen = [(scheme, None) for scheme in self._config.schemes if scheme not in seen]
        forms = set()
        for scheme, dtype in (*stored, *unseen):
            forms.add(form := _form(scheme, dtype))
            if scheme.act_order and form.group:  # what a rank makes of its share of the columns
                forms.add(replace(form, group=min(form.group, NARROWEST_GROUP)))
        return frozenset(forms)

    def form(self, module: str) -> Form | None:
        scheme = self._config.scheme(module)
        return _form(scheme) if scheme else None

    def read(self, matrix: StoredMatrix, weights: Weights) -> QuantizedMatrix | None:
        tensors = MatrixTensors(matrix, weights)
        weights.used.update(map(tensors.name, filter(tensors.has, _FOR_ACTIVATIONS)))
        if tensors.holds_floats("weight"):
            _refuse_unread(tensors, "floats", but="weight")
            return None
        if not any(map(tensors.has, _FOR_WEIGHTS)) and not self._config.scheme(matrix.name):
            return None  # and the reader of floats will miss it
        scheme = self._stored_scheme(matrix.name)
        found = _READERS[scheme.layout](tensors, scheme, _form(scheme))
        _refuse_unread(tensors, str(found.form))
        form = replace(_form(scheme, found.scales.dtype), zeros=found.zeros is not None)
        return replace(found, form=form, scales=found.scales.to(form.scale_dtype))

    def _stored_scheme(self, module: str) -> Scheme:
        """Of a module that the files hold quantised. A config may know it by another name."""
        general, *others = self._config.schemes
        return (self._config.scheme(module) or general) if others else general

    def _stored_scale_types(self) -> Iterator[tuple[Scheme, torch.dtype]]:
        weights = StoredWeights(self._files, torch.device("cpu"), torch.float32, decoder_name)
        for name in weights.names:
            module, _, part = name.rpartition(".")
            is_scale = part in SCALES or part.endswith(_SCALES_OF_STACKS)
            if is_scale and (dtype := SCALE_TYPES.get(weights.stored_dtype(name))):
                yield self._stored_scheme(module), dtype


def _form(scheme: Scheme, scale_dtype: torch.dtype | None = None) -> Form:
    if not scheme.group:  # one scale to each output takes no room, so one form serves all
        scale_dtype = torch.float32
    return Form(
        element=scheme.element,
        group=scheme.group,
        scale_dtype=scale_dtype or getattr(torch, scheme.scale_type),
        zeros=scheme.zeros,
        row_scales=scheme.global_scale,
        rounds_inputs=scheme.rounds_inputs,
    )


def _refuse_unread(tensors: MatrixTensors, held_as: str, but: str = "") -> None:
    for part in filter(tensors.has, _FOR_WEIGHTS):
        if part != but and tensors.name(part) not in tensors.weights.used:
            raise tensors.fault(part, f"has no place beside weights that are stored as {held_as}")
