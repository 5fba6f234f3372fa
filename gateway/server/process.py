"""Settings of the whole process, which suit one that does nothing but serve."""

import ctypes
import gc
import resource
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 20 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def return_large_blocks() -> None:
    """glibc would learn to keep blocks of up to 32 MiB, and so hold on to several copies of the largest file it saw."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def tune_collector() -> None:
    """What exists once the gateway has started stays for good, and a call's objects are freed without the collector."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
