"""Compiles Triton's kernels for real GPUs with none present, and reads what comes out."""

import re
from dataclasses import replace

import torch

from tests.support.triton_modes import recording

# Bytes a program may use. Code for sm_80 also has to fit sm_86 and sm_89, which have the least.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
QUANTIZED = {"_packed_matmul", "_sum_splits", "_dequantize", "_round_inputs"}
LORA = {"_lora_shrink", "_lora_expand", "_find_slots"}
MULTIPLIES = re.compile(r"= (tt\.dot|ttng\.warp_group_dot) ")


def compile_all(capability, run, shared_memory=SHARED_MEMORY):
    with recording(capability) as variants:
        run()
    compiled = [variant.compile() for variant in variants.values()]
    assert compiled
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= shared_memory[capability], kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name
    return compiled


def inner_loops(ir):
    """The bodies of the loops that hold no other, going by their indentation."""
    for _, body in re.findall(r"^( +)(?:%.*)?scf\.for .*\n((?:\1 .*\n)+)", ir, re.MULTILINE):
        yield from inner_loops(body) if "scf.for" in body else [body]


def overlaps_loads(kernel):
    """Whether every loop that multiplies has a later tile on its way while it does.

    A copy that is waited for straight away is asynchronous only in name. So each such loop must
    start copies of its own, and wait only until some are still pending.
    """
    multiplying = [body for body in inner_loops(kernel.asm["ttgir"]) if MULTIPLIES.search(body)]
    assert multiplying
    waits = [re.findall(r"ttg\.async_wait .*num = (\d+)", body) for body in multiplying]
    copies = all("async_copy_global_to_local" in body for body in multiplying)
    return copies and all(pending and "0" not in pending for pending in waits)


def misaligned(record):
    """The same tensors, each one element into a larger buffer."""

    def shift(tensor):
        return torch.cat((tensor.flatten()[:1], tensor.flatten()))[1:].view(tensor.shape)

    values = {name: getattr(record, name) for name in record.__slots__}
    return replace(record, **{k: shift(v) for k, v in values.items() if torch.is_tensor(v)})
