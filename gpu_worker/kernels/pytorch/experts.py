"""A mixture of experts on a CPU: group the tokens by expert, then one MLP for each group."""

import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.moe import Clamp, ExpertOptions
from gpu_worker.kernels.pytorch.layers import act_and_mul
from gpu_worker.kernels.pytorch.linear import prepare_linear


class GroupedExperts:
    def __init__(
        self, gate_up: Tensor, down: Tensor, first_expert: int, options: ExpertOptions
    ) -> None:
        self._mlps = {}
        for local in range(len(gate_up)):
            gate_up_bias, down_bias = options.biases(local)
            self._mlps[first_expert + local] = (
                prepare_linear(gate_up[local], gate_up_bias),
                prepare_linear(down[local], down_bias),
            )
        self._activation = options.activation

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, /) -> Tensor:
        ranked, order = ids.flatten().sort(stable=True)
        runs = torch.unique_consecutive(ranked, return_counts=True)
        experts, counts = (part.tolist() for part in runs)
        tokens = order // ids.shape[1]
        groups = x.index_select(0, tokens).split_with_sizes(counts)
        outputs = [self._run(expert, group) for expert, group in zip(experts, groups, strict=True)]
        weighted = torch.cat(outputs).float().mul_(weights.flatten()[order, None])
        return weighted.new_zeros(x.shape).index_add_(0, tokens, weighted).to(x.dtype)

    def _run(self, expert: int, x: Tensor) -> Tensor:
        if expert not in self._mlps:
            return torch.zeros_like(x)
        gate_up, down = self._mlps[expert]
        if isinstance(self._activation, Clamp):
            return down(reference.expert_activation(gate_up(x), self._activation))
        gate, up = gate_up(x).chunk(2, dim=1)
        return down(act_and_mul(gate, up, self._activation))
