"""Octavo: an inference server for open-weight language models."""
