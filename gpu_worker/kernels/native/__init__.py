"""The CPU's own kernels, in C. Start at `ops.py`, then `csrc/kernels.h`."""
