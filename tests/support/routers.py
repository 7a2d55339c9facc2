"""The routers of published models, with inputs for them."""

import torch

from gpu_worker.kernels.moe import RoutingSpec

_BIASED = {"sigmoid": True, "choice_bias": True}
# How many experts, and the `RoutingSpec`. True stands for a tensor.
ROUTERS = {
    "one expert": (1, {"top_k": 1}),
    "Mixtral": (8, {"top_k": 2}),
    "Qwen2 MoE": (60, {"top_k": 4, "renormalize": False}),
    "Qwen3-Next": (512, {"top_k": 10}),
    "Gemma 4": (128, {"top_k": 8, "expert_scales": True}),
    "DeepSeek V3": (256, {"top_k": 8, "groups": 8, "top_groups": 4, "scale": 2.5, **_BIASED}),
    "Kimi K2": (384, {"top_k": 8, "scale": 2.827, **_BIASED}),
    "odd groups": (21, {"top_k": 5, "groups": 7, "top_groups": 2, "renormalize": False}),
}


def routing_inputs(router, tokens, dtype, device="cpu"):
    """Logits whose rows lie apart, with NaN between them, and of which the best never tie."""
    count, settings = ROUTERS[router]
    generator = torch.Generator().manual_seed(count)
    logits = torch.full((tokens, count + 3), torch.nan, dtype=dtype)
    ranks = torch.rand(tokens, count, generator=generator).argsort()
    logits[:, :count] = 2 - ranks / 16
    # So low that every biased score is negative, and an expert of a closed group must not win as 0.
    vectors = {
        "choice_bias": torch.rand(count, generator=generator) * 0.3 - 2,
        "expert_scales": torch.rand(count, generator=generator) + 0.5,
    }
    tensors = {name: vector.to(device) for name, vector in vectors.items() if name in settings}
    return logits.to(device)[:, :count], RoutingSpec(**settings | tensors)


def assert_routes_match(routes, expected):
    assert torch.equal(routes[0].long(), expected[0].long())
    torch.testing.assert_close(routes[1], expected[1], rtol=1e-5, atol=1e-7)
