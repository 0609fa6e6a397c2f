"""Defaults, and ways to do a thing, that depend on the machine."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from threading import current_thread, main_thread
from typing import Literal

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_HAS_COMPANY = ContextVar("has_company", default=False)


def default_precision(accelerator: str = "auto") -> Literal["bf16-mixed", "32-true"]:
    """`bf16-mixed` where the hardware multiplies bf16 natively. Emulated bf16 is slower than fp32."""
    if accelerator != "cpu" and torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16-mixed" if native else "32-true"


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def default_micro_batch_tokens(device: torch.device) -> int:
    return 2048 if device.type == "cpu" else 4096


def default_cache_bytes(device: torch.device) -> int:
    """The most that the sampler's key-value cache may take."""
    if device.type != "cuda":
        return 2 << 30
    free, _ = torch.cuda.mem_get_info(device)
    return (free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)) // 2


def is_out_of_memory(error: BaseException) -> bool:
    is_on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


def to_device(values: ArrayLike, device: torch.device) -> Tensor:
    """An ordinary copy to a GPU would wait for all the work that is queued there."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@contextmanager
def quick_fp32_products(device: torch.device) -> Iterator[None]:
    """Through oneDNN, which on AMD's CPUs takes under half of MKL's time for large products.

    The switch allows bf16 inside a product, but only AMX does that. Elsewhere the result stays fp32.
    """
    is_alone = current_thread() is main_thread() and not _HAS_COMPANY.get()
    if device.type != "cpu" or not is_alone or not _has_bf16_without_amx():
        yield
        return
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


@contextmanager
def beside_other_threads() -> Iterator[None]:
    """That switch is the whole process's, so it would make another thread's rounding depend on timing."""
    token = _HAS_COMPANY.set(True)
    try:
        yield
    finally:
        _HAS_COMPANY.reset(token)


@cache
def _has_bf16_without_amx() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


@cache
def openmp() -> ctypes.CDLL | None:
    """PyTorch's OpenMP, if it has GNU's interface. A second pool of threads would fight it for the cores."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    library.omp_get_thread_num.argtypes = library.omp_get_num_threads.argtypes = ()  # Numba needs them.
    return library


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks. By default each is unmapped and page-faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        if _are_addresses_free():
            _ask_for_huge_pages(libc, psutil.virtual_memory().total // 2)


def _are_addresses_free() -> bool:
    process, policy = psutil.Process(), Path("/proc/sys/vm/overcommit_memory")
    limits = {process.rlimit(each)[0] for each in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)}
    return limits == {psutil.RLIM_INFINITY} and policy.exists() and policy.read_text().strip() != "2"


def _ask_for_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """For the heap's next `size` bytes. They take addresses now, and memory only once they are used."""
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(
            ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
        )
        libc.free(ctypes.c_void_p(start))
