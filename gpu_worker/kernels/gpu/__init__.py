"""The operations as Triton kernels.

A model's dimensions are compile-time constants. Whatever changes from step to step, the
alignment of a slice included, is named in `do_not_specialize`, so that no size compiles a kernel
anew while a request waits. An offset that can pass 2 ** 31 is computed in 64 bits.
"""
