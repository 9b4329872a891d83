"""What the machine is fast at."""

from __future__ import annotations

import ctypes
import platform

import torch


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where `device` has instructions for it, else float32: emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        native = instructions and torch.backends.mkldnn.is_available()
    else:
        native = False
    return torch.bfloat16 if native else torch.float32


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, only to fault them in again page by page.

    Activations are allocated and freed every step, and on a CPU those faults can cost as much as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
