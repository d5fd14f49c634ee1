"""Keeps glibc from holding on to freed memory, which is a third of what a browsed capture would take."""

import ctypes
import gc
from contextlib import suppress

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Let each new thread use what the others have freed."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
