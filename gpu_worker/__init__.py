"""Weights, KV memory, kernels, sampling and collectives: what runs a plan."""
