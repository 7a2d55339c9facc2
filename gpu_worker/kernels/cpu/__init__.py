"""The operations in batched PyTorch, arranged for a CPU."""
