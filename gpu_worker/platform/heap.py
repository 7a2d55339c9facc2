"""When glibc's malloc gives freed memory back to the system, and when it should not."""

import ctypes


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which for a small model rival its weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def keep_freed_buffers() -> None:
    """For code that allocates and frees megabytes all the time, and would fault in every page.

    glibc keeps free memory up to twice the largest block, of under 32 MiB, that it has seen freed.
    """
    bytes(30 << 20)  # never touched
