"""Convolutions, pools, padding and resizing for `eager.py`, by PyTorch's own functions, along any axes.

A slide is `(axis, size, stride, padding, dilation, count)`, for `count` windows of `size` elements along an axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
Slides = Sequence[tuple[int, int, int, int, int, int]]


def _as_images(
    x: Tensor, axes: Sequence[int], shape: Sequence[int], function: Callable[[Tensor], Tensor], *others: Tensor
) -> Tensor:
    """Applies a function to a batch whose other axes are `axes`, and have `shape` afterwards."""
    last = tuple(range(-len(axes), 0))
    moved = x.movedim(tuple(axes), last)
    batch, own = moved.shape[: -len(axes)], moved.shape[-len(axes) :]
    if x.numel() and math.prod(shape):
        result = function(moved.reshape(-1, *own).to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)
    else:  # PyTorch refuses these. The sums keep the result in the graph.
        result = x.new_zeros(*batch, *shape) + sum(each.flatten()[:0].sum() for each in (x, *others))
    return result.reshape(*batch, *shape).movedim(last, tuple(axes))


def conv(x: Tensor, weight: Tensor, channels: int, slides: Slides, groups: int) -> Tensor:
    axes, _, stride, padding, dilation, counts = zip(*slides, strict=True)

    def run(images: Tensor) -> Tensor:
        zeros = [0] * len(axes)
        return torch.convolution(images, weight.to(images.dtype), None, stride, padding, dilation, False, zeros, groups)

    return _as_images(x, (channels, *axes), (weight.shape[0], *counts), run, weight)


def conv_transpose(
    x: Tensor, weight: Tensor, channels: int, slides: Slides, groups: int, lengths: Sequence[int]
) -> Tensor:
    axes, _, stride, padding, dilation, _ = zip(*slides, strict=True)
    extra = [m - ((n - 1) * s - 2 * p + d * (k - 1) + 1) for (_, k, s, p, d, n), m in zip(slides, lengths, strict=True)]

    def run(images: Tensor) -> Tensor:
        return torch.convolution(images, weight.to(images.dtype), None, stride, padding, dilation, True, extra, groups)

    return _as_images(x, (channels, *axes), (weight.shape[1] * groups, *lengths), run, weight)


def _on_planes(x: Tensor, axes: Sequence[int], shape: Sequence[int], name: str, *options: object) -> Tensor:
    function = getattr(F, f"{name}{len(axes)}d")
    return _as_images(x, axes, shape, lambda planes: function(planes[:, None], *options))


def max_pool(x: Tensor, slides: Slides, rounds_up: bool) -> Tensor:
    axes, *options, counts = zip(*slides, strict=True)
    return _on_planes(x, axes, counts, "max_pool", *options, rounds_up)


def avg_pool(x: Tensor, slides: Slides, rounds_up: bool, counts_padding: bool) -> Tensor:
    if len(slides) == 3:  # PyTorch's own refuses an axis that is shorter than the window.
        return avg_pool(avg_pool(x, slides[:1], rounds_up, counts_padding), slides[1:], rounds_up, counts_padding)
    axes, *options, _, counts = zip(*slides, strict=True)
    return _on_planes(x, axes, counts, "avg_pool", *options, rounds_up, counts_padding)


def adaptive_pool(x: Tensor, lengths: Sequence[tuple[int, int]], kind: str) -> Tensor:
    axes, counts = zip(*lengths, strict=True)
    return _on_planes(x, axes, counts, f"adaptive_{kind}_pool", counts)


def windows(x: Tensor, slides: Slides) -> Tensor:
    for axis, size, stride, padding, dilation, _ in slides:
        x = pad_axes(x, [(axis, padding, padding)], 0, 0).unfold(axis, dilation * (size - 1) + 1, stride)
        x = x[..., ::dilation]
    return x


def pad_axes(x: Tensor, margins: Sequence[tuple[int, int, int]], mode: int, value: float) -> Tensor:
    """`mode` counts through constant, reflect, replicate and circular. A negative margin cuts, after the other pads."""
    for axis, before, after in margins:
        size, ends = x.shape[axis], (max(before, 0), max(after, 0))
        if mode:
            places = torch.arange(size, dtype=torch.float64, device=x.device)[None]
            x = x.index_select(axis, F.pad(places, ends, ("reflect", "replicate", "circular")[mode - 1])[0].long())
        else:
            fill = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None).to(x)
            first, last = (fill.expand(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in ends)
            x = torch.cat([first, x, last], dim=axis)
        x = x.narrow(axis, ends[0] - before, before + size + after)
    return x


def resize(x: Tensor, lengths: Sequence[tuple[int, int]], is_linear: bool, aligns: bool) -> Tensor:
    dtype, x = x.dtype, x.to(torch.promote_types(x.dtype, torch.float32)) if is_linear else x
    for axis, count in lengths:
        if is_linear:
            x = _as_images(x, [axis], [count], partial(_interpolated, count, aligns))
        else:
            places = torch.arange(x.shape[axis], dtype=torch.float32, device=x.device)
            x = x.index_select(axis, F.interpolate(places[None, None], count)[0, 0].long())
    return x.to(dtype)


def _interpolated(count: int, aligns: bool, rows: Tensor) -> Tensor:
    return F.interpolate(rows[:, None], count, mode="linear", align_corners=aligns)
