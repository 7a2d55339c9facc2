"""transformers' vision tower and projector for a model, without its language model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import AutoModel

from gpu_worker.checkpoint.transformers_config import BUILDING
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.pytorch.two_way import ANY_LENGTH
from gpu_worker.multimodal.families import Family
from gpu_worker.multimodal.pixels import Piece


def tower_name(family: Family, stored: str) -> str:
    """A tensor's name in `Tower`, from its published name or from transformers' current one."""
    name = stored.removeprefix("model.")
    for old, new in family.renamed.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name if name.startswith(family.modules) else stored


class Tower:
    """It takes no memory until it is loaded."""

    def __init__(self, family: Family, config: Any, dtype: torch.dtype) -> None:
        with BUILDING, torch.device("meta"):
            model = AutoModel.from_config(
                config, dtype=dtype, attn_implementation="sdpa", trust_remote_code=False
            )
        for name, _ in list(model.named_children()):
            if name not in family.modules:
                delattr(model, name)
        self._model = model.eval().requires_grad_(False)
        self.dtype, self.device = dtype, torch.device("meta")
        self.parameters = sum(each.numel() for each in model.parameters())
        self.deepstack = 0
        for name, module in model.named_modules():
            if name.endswith(".deepstack_merger_list"):
                self.deepstack = len(module)
            elif type(module).__name__.endswith("VisionEmbeddings"):
                # It gives a transposed view. Every sum would keep that, and every norm copy it.
                module.register_forward_hook(lambda _, __, output: output.contiguous())
        self.width: int = config.text_config.hidden_size * (1 + self.deepstack)

    def load(self, weights: Weights) -> None:
        """`weights` go by `tower_name`."""
        model, self.device = self._model, weights.device
        # No file holds such buffers as rope's frequencies. Initialising the model computes them,
        # and costs nothing for the parameters, which have no memory yet.
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model.initialize_weights()
        tensors = model.state_dict()
        for name, tensor in tensors.items():
            if weights.names or tensor.is_meta:  # random weights leave the buffers as they are
                stored = weights.read_floats(name, tuple(tensor.shape))
                tensors[name] = stored.to(self.device, tensor.dtype, copy=True)
        model.load_state_dict(tensors, assign=True)
        model.to(self.device)

    @torch.inference_mode()
    def __call__(self, pieces: Sequence[Piece]) -> Tensor:
        """Their embeddings, one piece after another: [embeddings, width]."""
        inputs = {
            name: torch.cat([piece[name].to(self.device) for piece in pieces]) for name in pieces[0]
        }
        with sdpa_kernel(ANY_LENGTH):
            output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.cat([_rows(level) for level in levels], dim=1).to(self.dtype)


def _rows(features: Tensor | Iterable[Tensor]) -> Tensor:
    """Some towers give one tensor, and others one for each image."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
