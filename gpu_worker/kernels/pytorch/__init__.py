"""The operations in PyTorch alone. They serve where a faster kernel is missing or wrong.

`ops.py` is the backend for a CPU, and `portable.py` the one for a GPU.
"""
