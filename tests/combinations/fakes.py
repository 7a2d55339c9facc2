"""Fakes that take away one cause of rounding each, so that what is left is compared tightly."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch

from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.pytorch.quantized import TorchQuantizedOps
from gpu_worker.multimodal.encoder import ImageEncoder
from tests.combinations import forked_ranks


@contextmanager
def faked(*fakes):
    """In this process, and in the ranks that it starts."""
    with ExitStack() as stack:
        spawn = partial(forked_ranks.spawn, fakes=fakes)
        stack.enter_context(patch("gpu_worker.multiproc.node._spawn", spawn))
        for fake in fakes:
            stack.enter_context(fake())
        yield


def unrounded_activations():
    """The same quantised weights on PyTorch's products, which need `enforce_eager`."""
    products = {k: v for k, v in vars(TorchQuantizedOps).items() if k.startswith("prepare")}
    return patch.multiple(NativeOps, **products)


def images_one_by_one():
    together = ImageEncoder._encode
    return patch.object(
        ImageEncoder, "_encode", lambda e, jobs: [together(e, [j])[0] for j in jobs]
    )


def float64_products():
    """Their order of summing, which goes by the batch, does not show in float32."""
    right = torch.nn.functional.linear

    def linear(x, weight, bias=None):
        return right(x.double(), weight.double(), bias if bias is None else bias.double()).to(x)

    return patch("torch.nn.functional.linear", linear)
