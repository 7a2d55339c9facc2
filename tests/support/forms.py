"""The forms that real checkpoints are read into, and random matrices of them."""

from dataclasses import replace

import torch

from gpu_worker.kernels.quantized import Form
from gpu_worker.quantization.cutting import take_inputs
from gpu_worker.quantization.random import random_matrix

_HALF = {"scale_dtype": torch.float16}
_K = {"scale_dtype": torch.int8, "super_blocks": True}
FORMS = {
    "int8": Form(element="int8"),
    "W8A8": Form(element="int8", scale_dtype=torch.bfloat16, rounds_inputs=True),
    "GPTQ-8": Form(element="int8", group=128, zeros=True, **_HALF),
    "fp8": Form(element="fp8", rounds_inputs=True),
    "fp8-block": Form(element="fp8", group=128, rounds_inputs=True),
    "W4A16": Form(element="int4", group=128, scale_dtype=torch.bfloat16),
    "W4A16-channel": Form(element="int4", zeros=True, **_HALF),
    "AWQ": Form(element="int4", group=64, zeros=True, **_HALF),
    "MXFP4": Form(element="fp4", group=32, scale_dtype=torch.bfloat16),
    "NVFP4": Form(element="fp4", group=16, row_scales=True, rounds_inputs=True, **_HALF),
    "Q8_0": Form(element="int8", group=32, **_HALF),
    "Q4_0": Form(element="int4", group=32, **_HALF),
    "Q4_1": Form(element="int4", group=32, offsets=True, **_HALF),
    "Q5_0": Form(element="int5", group=32, **_HALF),
    "Q5_1": Form(element="int5", group=32, offsets=True, **_HALF),
    "Q4_K": Form(element="int4", group=32, offsets=True, **_K),
    "Q5_K": Form(element="int5", group=32, offsets=True, **_K),
    "Q6_K": Form(element="int6", group=16, **_K),
}


def matrix_of(form, outputs, inputs, seed=0, device="cpu", *, shuffled=False, shard=None):
    """`shuffled` gives it an activation order, and `shard` is a range of inputs to keep."""
    generator = torch.Generator(device).manual_seed(seed)
    matrix = random_matrix(FORMS.get(form, form), outputs, inputs, generator)
    if shuffled:
        order = torch.randperm(inputs, generator=generator, device=device, dtype=torch.int32)
        matrix = replace(matrix, order=order)
    return take_inputs(matrix, shard) if shard else matrix


# Bits for each weight in a file, by the formats' own definitions, for rows of 1,024.
FILE_BITS = {
    "Q8_0": 8.5,
    "Q4_0": 4.5,
    "Q4_1": 5,
    "Q5_0": 5.5,
    "Q5_1": 6,
    "Q4_K": 4.5,
    "Q5_K": 5.5,
    "Q6_K": 6.5625,
    "MXFP4": 4.25,
    "NVFP4": 4.5,
    "AWQ": 4 + 20 / 64,
    "W4A16": 4 + 16 / 128,
    "GPTQ-8": 8 + 24 / 128,
    "int8": 8,
    "fp8": 8,
    "fp8-block": 8,
}
