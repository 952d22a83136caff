"""The JAX primitive that runs a `SizedProgram`, with its rules for lowering, differentiation and batching.

Each rule binds the primitive again, with a program that one of the `ss` dialect's passes has made. So the
transformations compose in any order, and XLA sees only plain StableHLO, which it can fuse and partition.

Unless JAX is set to 64 bits, it has no i64 or f64 arrays. The lowering converts those at the boundary. A value that
must keep all its bits, such as a seed, crosses as a pair of u32 words.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir

from shapescript.dialect.types import DType, TensorType
from shapescript.for_jax.programs import SizedProgram
from shapescript.lowering.stablehlo.builder import numbers
from shapescript.lowering.stablehlo.checks import DETAILS
from shapescript.runtime.errors import DTypeError, raise_at

_call = core.Primitive("shapescript")
_call.multiple_results = True


def run(program: SizedProgram, operands: Sequence[Any]) -> list[Any]:
    """Gives the results, the number of the check that has failed, and the words of the values for its message."""
    # Inside `jax.shard_map`, a type says along which axes of the mesh its value differs.
    each = [jax.typeof(x).manual_axis_type.varying for x in operands]
    if varying := frozenset().union(*each):
        pairs = zip(operands, each, strict=True)
        operands = [jax.lax.pcast(x, tuple(sorted(varying - own)), to="varying") for x, own in pairs]
    return list(_call.bind(*operands, program=program))


def jax_dtype(dtype: DType) -> Any:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(dtype.torch_name))


def _compiled(*operands: Any, program: SizedProgram) -> Any:
    if program.jitted is None:
        program.jitted = jax.jit(lambda *traced: run(program, traced))
    with jax.disable_jit(False):  # There is no other way to run it.
        return program.jitted(*operands)


def _result_types(*operands: Any, program: SizedProgram) -> list[Any]:
    types = [(numbers(x.shape), jax_dtype(x.dtype)) for x in program.lowered[0].results]
    types += [([], jnp.int32), ([DETAILS, 2], jnp.uint32)]
    if operands and operands[0].manual_axis_type.varying:  # `run` has made them all vary alike.
        whole = operands[0].sharding.update(spec=())
        return [operands[0].update(tuple(shape), dtype, False, sharding=whole) for shape, dtype in types]
    return [jax.core.ShapedArray(tuple(shape), dtype) for shape, dtype in types]


def _converted(value: Any, wanted: Any) -> Any:
    if value.type == wanted:
        return value
    is_words = value.type.rank != wanted.rank
    return stablehlo.bitcast_convert(wanted, value) if is_words else stablehlo.convert(wanted, value)


def _lower(context: Any, *operands: Any, program: SizedProgram) -> list[Any]:
    outer = context.module_context
    module = deserialize_portable_artifact(program.lowered[1], outer.context)
    signature = ir.FunctionType(ir.TypeAttr(ir.SymbolTable(module.operation)["main"].attributes["function_type"]).value)
    name = mlir.merge_mlir_modules(outer.module, program.name, module, dst_symtab=outer.symbol_table)
    results = func.CallOp(signature.results, name, list(map(_converted, operands, signature.inputs))).results
    types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in context.avals_out]
    return list(map(_converted, results, types))


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, program: SizedProgram) -> tuple[list[Any], list[Any]]:
    results, wanted = run(program, operands), set()
    for argument, tangent in zip(program.arguments, tangents, strict=True):
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0:
            if not isinstance(argument.type, TensorType):
                problem = "is a number, which has no derivative; declare it as `[]`, or use `jax.lax.stop_gradient`"
                raise_at(DTypeError, argument.where, f"{argument.subject} {problem}")
            wanted.add(argument.leaf)
    found = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    if program.differentiable and (derived := program.tangent(wanted)).leaves:
        stacks = []
        for leaf, argument in zip(derived.leaves, derived.arguments[len(operands) :], strict=True):
            parts = [ad.instantiate_zeros(tangents[i]) for i in program.positions(leaf)]
            assert isinstance(argument.type, TensorType)
            whole = parts[0] if len(parts) == 1 else jnp.stack(parts)
            stacks.append(whole.reshape(numbers(argument.type.shape)))
        for i, tangent in zip(program.differentiable, run(derived, [*operands, *stacks]), strict=False):
            found[i] = tangent
    return results, found


def _transpose(gradients: Sequence[Any], *operands: Any, program: SizedProgram) -> list[Any]:
    """A tangent's transpose is the gradient of its primal. Any other linear program's is its own gradient, at zero."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    given = [i for i in program.differentiable if not isinstance(gradients[i], ad.Zero)]
    found: list[Any] = [None] * len(operands)
    if not given:
        return found
    primal, seeds = program.primal, [gradients[i] for i in given]
    if primal is not None and min(linear) >= (count := len(primal.arguments)):
        wanted = {program.leaves[i - count]: i for i in linear}
        derived = primal.gradient(wanted, [primal.differentiable[i] for i in given])
        for leaf, gradient in zip(derived.leaves, run(derived, [*operands[:count], *seeds]), strict=False):
            found[wanted[leaf]] = gradient
        return found
    derived = program.gradient({program.arguments[i].leaf for i in linear}, given)
    values = [jnp.zeros(x.aval.shape, x.aval.dtype) if i in linear else x for i, x in enumerate(operands)]
    for leaf, gradient in zip(derived.leaves, run(derived, [*values, *seeds]), strict=False):
        positions = program.positions(leaf)
        for i, part in zip(positions, gradient.reshape(len(positions), *values[positions[0]].shape), strict=True):
            found[i] = part if i in linear else None
    return found


def _one_by_one(program: SizedProgram, operands: Sequence[Any], mapped: Sequence[int]) -> list[Any]:
    """Runs each row in turn, and reports the first check that fails."""

    def step(rows: dict[int, Any]) -> list[Any]:
        return run(program, [rows.get(i, x) for i, x in enumerate(operands)])

    *results, failed, details = jax.lax.map(step, {i: operands[i] for i in mapped})
    if not failed.size:
        return [*results, failed.sum(dtype=failed.dtype), details.sum(0, dtype=details.dtype)]
    first = jnp.argmax(failed != 0)
    return [*results, failed[first], details[first]]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, program: SizedProgram) -> tuple[list[Any], list[Any]]:
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    count, leaves = moved[mapped[0]].shape[0], {program.arguments[i].leaf for i in mapped}
    if all(isinstance(program.arguments[i].type, TensorType) for i in mapped):
        for i in (i for leaf in leaves for i in program.positions(leaf) if i not in mapped):
            moved[i] = jnp.broadcast_to(moved[i], (count, *moved[i].shape))
        results = run(program.batched(leaves, count), moved)
    else:  # A number may steer a loop or a branch, so it cannot be given an axis.
        results = _one_by_one(program, moved, mapped)
    return results, [*[0] * (len(results) - 2), None, None]


_call.def_impl(_compiled)
_call.def_abstract_eval(_result_types)
mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batch
