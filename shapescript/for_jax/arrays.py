"""Checks JAX arrays against a signature, with the checker and the messages of every other backend."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shapescript.dialect.types import DTYPES, DType, Kind, ScalarType
from shapescript.for_jax.primitive import jax_dtype
from shapescript.runtime.call import arrays
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.libraries import is_tensor
from shapescript.runtime.call.slots import Slot
from shapescript.runtime.errors import DomainError, DTypeError, ShapeError
from shapescript.runtime.ssx.specs import TensorSpec

_KINDS = {"bool": Kind.BOOL, "int": Kind.INT, "size": Kind.INT, "float": Kind.FLOAT}


# The checker asks these three of a library of arrays.
def accept(slot: Slot, leaf: Any, has_values: bool) -> Any:
    return leaf if leaf.dtype == jnp.bfloat16 else arrays.accept(slot, leaf)


def device(array: Any) -> str:
    """JAX decides where a function runs, so the `devices` of a file say nothing here."""
    return "cpu"


def dtype_name(array: Any) -> str:
    return "bf16" if array.dtype == jnp.bfloat16 else arrays.dtype_name(array)


class StandInChecker(Checker):
    """Checks what `stand_in` gives."""

    @property
    def library(self) -> ModuleType:
        return sys.modules[__name__]


def as_declared(slot: Slot, leaf: Any) -> Any:
    """As everywhere in JAX, a Python number can stand for an array of rank 0."""
    is_number = type(leaf) in (bool, int, float)
    return np.asarray(leaf) if is_number and isinstance(slot.spec, TensorSpec) and not slot.spec.axes else leaf


def stand_in(slot: Slot, leaf: Any) -> Any:
    """For a JAX array, which may be traced, a NumPy array or a Python number of its type, with no memory."""
    if is_tensor(leaf):
        slot.fail(DTypeError, "should be a JAX or a NumPy array, got a PyTorch tensor")
    if not isinstance(leaf, jax.Array):
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
        slot.fail(DTypeError, f"should be {slot.spec.text}, got an array of {leaf.dtype}")
    if any(map(jax.export.is_symbolic_dim, leaf.shape)):
        slot.fail(
            ShapeError, f"has the symbolic shape {leaf.shape}; `ssc --emit stablehlo` gives a function for all sizes"
        )
    if isinstance(slot.spec, TensorSpec):
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
    if leaf.ndim:
        slot.fail(DTypeError, f"should be a number, got an array of shape {leaf.shape}")
    return np.zeros((), leaf.dtype).item()


def number_type(kind: str) -> ScalarType:
    return ScalarType(_KINDS[kind])


def as_words(value: float, dtype: DType) -> Any:
    """The bits of an i64 or an f64, as a pair of u32."""
    return np.array([value], dtype.torch_name).view(np.uint32)


def tensor_operand(slot: Slot, leaf: Any, name: str) -> Any:
    """Converts an array that has passed the checker to the dtype `name`, or the nearest that JAX has."""
    dtype = jax_dtype(DTYPES[name])
    if DTYPES[name].kind is Kind.INT and not np.can_cast(leaf.dtype, dtype):
        held = next(str(each) for each in DTYPES.values() if each.torch_name == dtype.name)
        if isinstance(leaf, jax.core.Tracer):
            slot.fail(DTypeError, f"should hold {held}, got traced {dtype_name(leaf)}, whose values may not fit")
        if not arrays.fits(leaf, held):
            slot.fail(DomainError, f"holds values that do not fit in {held}")
    return jnp.asarray(leaf, dtype)


def number_operand(leaf: Any, checked: Any, dtype: DType) -> Any:
    """A Python number keeps all its bits."""
    if isinstance(leaf, jax.Array):
        return leaf
    return np.bool_(checked) if dtype is DType.BOOL else as_words(checked, dtype)


def seed_operand(slot: Slot, key: Any) -> Any:
    """A key of `jax.random` gives a seed of 63 random bits. An integer is the seed itself."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63:
        return as_words(int(key), DType.I64)
    if isinstance(key, jax.Array | np.ndarray):
        if key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
            return jnp.asarray(key)
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.shape == () if is_typed else (key.shape, key.dtype) == ((2,), np.uint32):
            return jax.random.bits(key, (2,), jnp.uint32) >> np.array([0, 1], np.uint32)
    found = f"{key.dtype} of shape {key.shape}" if hasattr(key, "dtype") else type(key).__name__
    slot.fail(DTypeError, f"should be one key of `jax.random`, or an int of 64 bits, got {found}")
