"""Rounds float weights to the integers and scales that `std.q8` and `std.q4` read."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from shapescript.runtime.call.slots import Slot, Subject, take_apart
from shapescript.runtime.call.tensors import TORCH_DTYPES
from shapescript.runtime.errors import DomainError, DTypeError, ShapeError, raise_at
from shapescript.runtime.ssx.specs import LeafSpec, ListSpec, Spec, StructSpec, TensorSpec
from shapescript.runtime.weights import Weights, built, checked, key_of, struct_of

_GROUP = 32


def _codes(weight: torch.Tensor, scale: torch.Tensor, least: int, most: int) -> torch.Tensor:
    """The nearest multiples of the scale as it is stored. A scale of 0 gives 0."""
    return (weight / scale[..., None]).nan_to_num(0, 0, 0).round().clamp(least, most)


def _eight_bits(weight: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (torch.nn.functional.pad(weight.abs(), (0, 1)).amax(1) / 127).to(dtype)  # A row may be empty.
    return _codes(weight, scale, -127, 127).to(torch.int8), scale


def _four_bits(weight: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """There is one more code below 0 than above, so the scale takes the sign that puts the largest weight there."""
    groups = weight.reshape(len(weight), weight.shape[1] // _GROUP, _GROUP)
    scale = (groups.gather(2, groups.abs().argmax(2, keepdim=True))[..., 0] / -8).to(dtype)
    low, high = (_codes(groups, scale, -8, 7) + 8).to(torch.uint8).chunk(2, dim=2)
    return low | high << 4, scale


_FORMATS = {("i8", 2, 1): _eight_bits, ("u8", 3, 2): _four_bits}  # by the weight's dtype and the ranks of the two


def _without_scales(spec: Spec, scales: dict[LeafSpec, TensorSpec]) -> Spec:
    """The type of the value before it is quantised. `scales` receives the scale of each weight that will be."""
    if isinstance(spec, LeafSpec):
        return spec
    if isinstance(spec, ListSpec):
        return replace(spec, element=_without_scales(spec.element, scales))
    members = tuple(_without_scales(member, scales) for member in spec.members)
    if isinstance(spec, StructSpec):
        named = dict(zip(spec.fields, members, strict=True))
        match named.get("weight"), named.pop("scale", None):
            case TensorSpec() as weight, TensorSpec() as scale if TORCH_DTYPES[scale.dtype].is_floating_point:
                if (weight.dtype, len(weight.axes), len(scale.axes)) in _FORMATS:
                    scales[weight] = scale
                    return replace(spec, members=tuple(named.values()), fields=tuple(named))
    return replace(spec, members=members)


def _quantized(slot: Slot, scale: TensorSpec, weight: Any) -> tuple[torch.Tensor, torch.Tensor]:
    assert isinstance(slot.spec, TensorSpec)
    rounding = _FORMATS[slot.spec.dtype, len(slot.spec.axes), len(scale.axes)]
    if not (isinstance(weight, torch.Tensor) and weight.is_floating_point()):
        slot.fail(DTypeError, f"should be a tensor of floats, got {getattr(weight, 'dtype', type(weight).__name__)}")
    if weight.ndim != 2:
        slot.fail(ShapeError, f"should be a matrix, got the shape {list(weight.shape)}")
    if rounding is _four_bits and weight.shape[1] % _GROUP:
        slot.fail(ShapeError, f"has rows of {weight.shape[1]}, which cannot be cut into groups of {_GROUP}")
    codes, scales = rounding(weight.detach().float(), TORCH_DTYPES[scale.dtype])
    if not (weight.isfinite().all() and scales.isfinite().all()):
        slot.fail(DomainError, f"holds a NaN, an infinity, or a value too large for a scale in {scale.dtype}")
    return codes.contiguous(), scales.contiguous()


def quantize(value: object, struct: object) -> Weights:
    whole, where = struct_of(struct)
    subject, scales = Subject(where), dict[LeafSpec, TensorSpec]()
    plain = _without_scales(whole, scales)
    if not scales:
        raise_at(DTypeError, where, f"`{whole.name}` has no quantised layer; import some from `std.q8` or `std.q4`")
    slots, leaves = take_apart(plain, value, subject, whole.name)
    values = {key_of(slot): leaf for slot, leaf in zip(slots, leaves, strict=True)}
    for slot in slots:
        if scale := scales.get(slot.spec):
            key = key_of(slot)
            values[key], values[key.removesuffix("weight") + "scale"] = _quantized(slot, scale, values[key])

    def leaf(spec: LeafSpec, key: str) -> Any:
        found = values[key].detach() if isinstance(values[key], torch.Tensor) else values[key]
        return None if found is None and spec.default is not None else checked(spec, key, found, subject)

    weights: Weights = built(whole, "", leaf, lambda _, key: values[key])
    return weights.requires_grad_(False)
