"""Gives the system back the memory that loading used in passing."""

import ctypes


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which for a small model rival its weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
