"""Speculative decoding: guess the next few tokens cheaply, and check them in one forward pass."""
