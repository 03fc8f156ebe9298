"""Torch caches no memory on a CPU, so glibc's allocator decides what a step's tensors cost. Others are left alone."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Or each step gives its memory back to the system, and the next faults it in again, page by page."""
    if _GLIBC:
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**29)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it takes


def give_back_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
