"""Runs functions on XLA, from PyTorch's tensors: through `to_jax`, and as the module that `ssc` emits."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend import backend
from jax.extend.mlir import deserialize_portable_artifact, ir, refine_polymorphic_shapes
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

import shapescript
from shapescript import to_stablehlo
from shapescript.runtime.call.blocks import join_block
from shapescript.runtime.call.checked import CheckedCall
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.frozen import unwrapped
from shapescript.runtime.native import NativeFunction
from shapescript.runtime.ssx.specs import TensorSpec

jax.config.update("jax_num_cpu_devices", 4)  # for the tests of sharding
_NATIVE_CALL = NativeFunction.__call__


def to_numpy(x):
    if not isinstance(x, torch.Tensor):
        return x
    x = x.detach().resolve_neg()
    return x.float().numpy().astype(jnp.bfloat16) if x.dtype is torch.bfloat16 else x.numpy().copy()


def to_torch(x):
    x = np.asarray(x).copy()
    return torch.from_numpy(x.astype(np.float32)).bfloat16() if x.dtype == jnp.bfloat16 else torch.from_numpy(x)


def specialised(portable, name, arrays, constants=()):
    """Gives one function of a module the shapes of `arrays`, and the values of those at the positions `constants`.

    Gives the module that XLA's shape refinement makes of that, and the function's checks.
    """
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = deserialize_portable_artifact(portable, context)
        function = ir.SymbolTable(module.operation)[name]
        for other in [op for op in module.body.operations if op != function]:
            other.erase()
        function.attributes["sym_name"] = ir.StringAttr.get("main")
        block = function.entry_block
        with ir.InsertionPoint.at_block_begin(block):
            for i, (argument, array) in enumerate(zip(block.arguments, arrays, strict=True)):
                generic = argument.type
                argument.set_type(ir.RankedTensorType.get(array.shape, generic.element_type))
                if i in constants:
                    argument.replace_all_uses_with(stablehlo.constant(ir.DenseElementsAttr.get(array)))
                else:
                    cast = stablehlo.ConvertOp(generic, argument)
                    argument.replace_all_uses_except(cast.result, cast.operation)
        type_ = ir.FunctionType.get([x.type for x in block.arguments], function.type.results)
        function.attributes["function_type"] = ir.TypeAttr.get(type_)
        listed = function.attributes.get("ss.checks", [])
        checks = [{key: check[key].value for key in ("error", "where", "message")} for check in listed]
        return refine_polymorphic_shapes(
            mlir.module_to_bytecode(module), enable_shape_assertions=False, validate_static_shapes=True
        ), checks


def run_module(portable, name, arrays, constants=()):
    """Gives the results, and the description of the check that has failed, if any."""
    arrays = list(map(np.asarray, arrays))
    refined, checks = specialised(portable, name, arrays, constants)
    client = backend.get_backend("cpu")
    with jax.enable_x64():
        executable = client.compile_and_load(refined, client.devices()[:1], backend.get_compile_options(1, 1))
        results = list(map(np.asarray, executable.execute(list(map(jnp.asarray, arrays)))))
    failed = results.pop() if checks else 0
    return results, checks[failed - 1] if failed else None


@functools.cache
def for_jax(function):
    return shapescript.to_jax(function)


@functools.cache
def _emitted(function, dtypes):
    checked, value_checks = function._source
    module, name = checked(), function.__name__
    with mock.patch.object(to_stablehlo, "instances", return_value=[dtypes]):
        return to_stablehlo.export(module, {name: module.functions[name]}, value_checks, is_portable=True)


def _run_emitted(function, call):
    slots = [
        (slot.spec, to_numpy(x))
        for slot, x in zip(call.table.slots, call.leaves, strict=True)
        if slot.number is not None
    ]
    sizes = [i for i, (spec, _) in enumerate(slots) if getattr(spec, "kind", "") == "size"]
    arrays = [join_block(spec, x) for spec, x in slots]
    return run_module(_emitted(function, call.dtypes), function.__name__, arrays, sizes)


def _compare_with_emitted(function, call, outcome):
    """`outcome` is the results through `to_jax`, or the error."""
    if "too large" in str(isinstance(outcome, Exception) and outcome):  # XLA would abort on the shape.
        return
    try:
        results, failed = _run_emitted(function, call)
    except shapescript.CompileError as error:
        assert {d.code for d in error.diagnostics} == {"E0603"}
        return
    if isinstance(outcome, Exception):
        assert failed and failed["error"] == type(outcome).__name__ and str(outcome).startswith(failed["where"])
        return
    assert failed is None
    for ours, theirs in zip(map(to_torch, results), outcome, strict=True):
        scale = float(theirs.detach().double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        slack = (torch.finfo(ours.dtype).eps ** 0.5 * max(scale, 1)) if ours.is_floating_point() else 0
        torch.testing.assert_close(ours.reshape(theirs.shape), theirs.detach(), rtol=0, atol=slack, equal_nan=True)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context, run, *inputs):
        context.run, context.inputs = run, list(map(to_numpy, inputs))
        results = tuple(map(to_torch, run(*context.inputs)))
        context.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return results

    @staticmethod
    def backward(context, *gradients):
        def floats(*inputs):
            return [x for x, d in zip(context.run(*inputs), gradients, strict=True) if d.is_floating_point()]

        with jax.enable_x64(), _skipping_refusals():
            pull = jax.vjp(floats, *map(jnp.asarray, context.inputs))[1]
            return None, *map(to_torch, pull([jnp.asarray(to_numpy(d)) for d in gradients if d.is_floating_point()]))


@contextlib.contextmanager
def _skipping_refusals():
    try:
        yield
    except shapescript.CompileError as error:
        pytest.skip(f"{error.diagnostics[0].code}: StableHLO cannot express this program")


def _call(function, /, *arguments, **keywords):
    if function._source is None or torch.compiler.is_compiling() or function._executable.entries.interpreted:
        return _NATIVE_CALL(function, *arguments, **keywords)
    leaves, spec = unwrapped(function._flatten(arguments, keywords)), function._spec
    call = CheckedCall(spec, function._executable.tables.of(leaves), leaves, Checker(["cpu"]))
    wanted = [i for i, x in enumerate(call.leaves) if getattr(x, "requires_grad", False)]
    values = list(map(to_numpy, call.leaves))
    if spec.is_random:
        values[-1] = int(values[-1])

    def run(*inputs):
        given = dict(zip(wanted, inputs, strict=True))
        with jax.enable_x64():
            results = for_jax(function)._run(tuple(given.get(i, x) for i, x in enumerate(values)))
        return [x for x in results if not isinstance(x, int)]  # The ints are the lengths of lists.

    try:
        with _skipping_refusals():
            outputs = _Differentiable.apply(run, *(call.leaves[i] for i in wanted))
    except (shapescript.ShapeError, shapescript.DomainError) as error:
        _compare_with_emitted(function, call, error)
        raise
    _compare_with_emitted(function, call, outputs)
    results = [x if isinstance(leaf, TensorSpec) else x.item() for leaf, x in zip(spec.results, outputs, strict=False)]
    return function._assemble(call.finish(results, outputs[len(results) :]))


def in_place_of_native():
    """Under this, a call on the native backend runs on XLA in both ways, which must agree."""
    return mock.patch.object(NativeFunction, "__call__", _call)
