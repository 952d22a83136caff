"""Random numbers for `eager.py`, with the bits that compiled code draws. `frontend/builtins/random.py` defines them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

Tensor = torch.Tensor
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _mix(z: Tensor) -> Tensor:
    z = z + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        z = (z ^ (z >> shift & 2 ** (64 - shift) - 1)) * factor
    return z


def stream(outer: int, *steps: int) -> int:
    return int(functools.reduce(lambda z, step: _mix(z + step), steps, torch.tensor(outer, device="cpu")))


def _bits(seed: Tensor, stream: int, shape: Sequence[int]) -> Tensor:
    return _mix(torch.arange(math.prod(shape), device=seed.device).reshape(tuple(shape)) * _GOLDEN + stream + seed)


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _fraction(bits: Tensor, dtype: torch.dtype) -> Tensor:
    count = round(2 / torch.finfo(dtype).eps)
    return (bits & count - 1).to(_working(dtype)) / count


def uniform(seed: Tensor, stream: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _fraction(_bits(seed, stream, shape), dtype).to(dtype)


def normal(seed: Tensor, stream: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    bits = _bits(seed, stream, shape)
    radius, turn = _fraction(bits, _working(dtype)), _fraction(_mix(bits), _working(dtype))
    return ((-2 * (1 - radius).log()).sqrt() * (turn * math.tau).cos()).to(dtype)


def dropout(x: Tensor, p: float, seed: Tensor, stream: int) -> Tensor:
    stays = uniform(seed, stream, x.shape, torch.float32) >= p
    return (x.to(_working(x.dtype)) * (stays.to(_working(x.dtype)) * (1 / (1 - p) if p < 1 else 0))).to(x.dtype)


def perturbed(logits: Tensor, seed: Tensor, stream: int) -> Tensor:
    fraction = uniform(seed, stream, logits.shape, dtype := _working(logits.dtype))
    return logits.to(dtype) - (-fraction.clamp(min=torch.finfo(dtype).eps / 4).log()).log()
