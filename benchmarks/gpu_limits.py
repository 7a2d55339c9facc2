"""The least time in which a card could run a workload on a dense model.

Prompts run first, and then all requests decode together. A step's products take as long as their
weights take to read or their operations to do, whichever is longer. Attention's time is added.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Card(NamedTuple):
    bandwidth: float  # bytes a second
    rate: float  # operations a second, in 16 bits
    rate_in_fp8: float


def least_seconds(config: dict[str, Any], lengths: Sequence[tuple[int, int]], card: Card) -> float:
    """`lengths` are each request's tokens in and out. The head and the KV cache have 16 bits."""
    hidden, layers, dim = config["hidden_size"], config["num_hidden_layers"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    weights = layers * hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    head = hidden * config["vocab_size"]
    size, in_fp8 = _weight_size(config)

    def products(tokens: int, samples: int) -> float:
        rate = card.rate_in_fp8 if in_fp8 else card.rate
        body = max(weights * size / card.bandwidth, 2 * tokens * weights / rate)
        return body + max(2 * head / card.bandwidth, 2 * samples * head / card.rate)

    prompts = [n_in for n_in, _ in lengths]
    seconds = products(sum(prompts), len(prompts))
    seconds += sum(2 * layers * queries * n * n for n in prompts) / card.rate
    for step in range(1, max(n_out for _, n_out in lengths)):
        contexts = [n_in + step for n_in, n_out in lengths if step < n_out]
        seconds += products(len(contexts), len(contexts))
        seconds += 4 * layers * keys * sum(contexts) / card.bandwidth
    return seconds


def _weight_size(config: dict[str, Any]) -> tuple[float, bool]:
    """A weight's bytes with its share of a scale, and whether it is multiplied in FP8."""
    if "quantization_config" not in config:
        return 2, False
    [group] = config["quantization_config"]["config_groups"].values()
    weights = group["weights"]
    scale = 2 / (weights.get("group_size") or config["hidden_size"])
    return weights["num_bits"] / 8 + scale, "input_activations" in group
