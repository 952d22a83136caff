"""Tensors that end, or start, at a page that may not be touched, so that a stray access is a crash."""

import ctypes
import mmap

import torch


def guarded(tensor, at_end=True):
    page, size = mmap.PAGESIZE, tensor.numel() * tensor.element_size()
    if not size:
        return tensor
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    offset = page + (room - size) * at_end
    return (
        torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        .view(tensor.shape)
        .copy_(tensor)
    )


def guard_new_tensors(monkeypatch):
    """Entries that are loaded from now on make their results, and the interpreter's intermediates, against a guard."""
    real = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *sizes, **options: guarded(real(*sizes, **options)))
