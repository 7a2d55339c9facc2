"""How a mixture of experts differs from one model to the next, as its kernels are told."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class RoutingSpec:
    """How a router's logits become each token's experts, and their weights."""

    top_k: int
    sigmoid: bool = False  # an expert's score is the sigmoid of its logit, not a softmax over all
    choice_bias: Tensor | None = None  # [experts] float32: added to the scores only to rank them
    # The experts form equal groups, ranked by the sum of their best two. A token picks from the
    # first `top_groups`, which in training bounded the machines that it was sent to.
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    expert_scales: Tensor | None = None  # [experts] float32: and by their expert's own

    def check(self, experts: int) -> None:
        size, rest = divmod(experts, self.groups)
        if rest or self.top_groups > self.groups or not 0 < self.top_k <= size * self.top_groups:
            raise ValueError(
                f"Cannot choose {self.top_k} of {experts} experts, from {self.top_groups} of "
                f"{self.groups} groups"
            )


class Clamp(NamedTuple):
    """gpt-oss's SwiGLU: gate * sigmoid(alpha * gate) * (up + 1).

    The gate is first held below `limit`, and up within `limit` of zero.
    """

    alpha: float
    limit: float


ExpertActivation = Literal["silu", "gelu_tanh"] | Clamp


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ExpertOptions:
    """What an expert has besides its matrices."""

    activation: ExpertActivation = "silu"
    gate_up_bias: Tensor | None = None  # [experts, 2 * width], gates first
    down_bias: Tensor | None = None  # [experts, hidden]
    among: int | None = None  # the experts that tokens choose from, if other ranks may hold some

    def biases(self, expert: int) -> tuple[Tensor | None, Tensor | None]:
        gate_up, down = self.gate_up_bias, self.down_bias
        return None if gate_up is None else gate_up[expert], None if down is None else down[expert]


PLAIN = ExpertOptions()
