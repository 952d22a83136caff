"""Builds and calls `peak.c`."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch


@functools.cache
def _library() -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", *flags, Path(__file__).with_name("peak.c"), "-o", f"{folder}/peak.so"], check=True)
        library = ctypes.CDLL(f"{folder}/peak.so")
    library.multiply_add.restype = ctypes.c_long
    return library


def multiply_add() -> int:
    """Returns how many it did."""
    return _library().multiply_add(ctypes.c_long(1 << 20), torch.get_num_threads())


def read_through(x: torch.Tensor) -> None:
    _library().read_through(ctypes.c_void_p(x.data_ptr()), ctypes.c_long(x.numel()), torch.get_num_threads())
