"""A model's forward pass over its KV cache, run eagerly or replayed from a graph."""
