"""Joins the front end to the lowering: compiles one function, or shows one stage of that."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.autodiff import entries, functions
from shapescript.dialect.autodiff.nan_tracing import trace_nans
from shapescript.dialect.context import session
from shapescript.dialect.text import printer
from shapescript.dialect.transforms.comprehensions import obstacles
from shapescript.dialect.types import DTYPES, DType, TensorType
from shapescript.frontend.diagnostics import count
from shapescript.frontend.emit import to_ss
from shapescript.frontend.emit.interface import describe_extras
from shapescript.frontend.items.functions import Definition
from shapescript.lowering import pipeline
from shapescript.lowering.cuda.cubins import compile_kernels
from shapescript.lowering.errors import blamed
from shapescript.lowering.kernel.summary import summarise_kernels
from shapescript.lowering.linalg.intrinsics import FROZEN
from shapescript.lowering.native import library, target
from shapescript.runtime.errors import Json
from shapescript.runtime.ssx.artifact import Key
from shapescript.runtime.ssx.compiled import Compiled, CudaKernel, Training, Transform, entry_name

Instance = tuple[Definition, Sequence[str], Training | None]


def _built(
    function: Definition, dtypes: Sequence[str], training: Training | None, device: str, nan_checks: bool = False
) -> tuple[ir.Module, Json]:
    """The function in the `ss` dialect, or one of its entries for training. Also gives `Compiled.gradient`."""
    types = tuple(DTYPES[name] for name in dtypes)
    with blamed(function.name, "to_ss"):
        module = to_ss.build(function, types, "_".join([function.name, *dtypes]), device == "cuda", nan_checks)
    result_count = len(mlir.yielded(mlir.body(mlir.functions(module)[0])))
    module, gradient = _entry(function, types, module, training)
    if nan_checks:
        role, transforms = (training.role, training.transforms) if training else ("inference", ())
        is_backward = role == "backward" or any(transform.name == "vjp" for transform in transforms)
        with blamed(function.name, "trace_nans"):
            module = trace_nans(module, is_backward, result_count if role == "forward" else None)
    return module, gradient


def _entry(
    function: Definition, types: tuple[DType, ...], module: ir.Module, training: Training | None
) -> tuple[ir.Module, Json]:
    if training is None:
        return module, {}
    if training.frozen:
        mlir.functions(module)[0].attributes[FROZEN] = mlir.integers(training.frozen)
        return module, {}
    if training.transforms:
        return _transformed(function, types, module, training.transforms)
    with blamed(function.name, f"{training.role}_entry"):
        if training.given is None:
            return entries.forward_entry(module, training.wanted), {}
        backward = entries.backward_entry(module, training.wanted, training.given)
    described = describe_extras(function, types, backward.symbols, backward.extras)
    return backward.module, described | {"given": backward.given, "leaves": backward.leaves}


def _transformed(
    function: Definition, types: tuple[DType, ...], module: ir.Module, transforms: Sequence[Transform]
) -> tuple[ir.Module, Json]:
    """Its arguments are described as a backward entry's are, but without the axes that batching gives them."""
    extras: list[TensorType] = []
    if problem := functions.obstacle(module):
        raise NotImplementedError(problem)
    if any(transform.name != "batch" for transform in transforms):
        functions.erase_prints(module)
    for name, leaves, given in transforms:
        with blamed(function.name, name):
            passes: dict[str, Callable[..., functions.Transformed]]
            passes = {"vjp": partial(functions.vjp, given=given), "jvp": functions.jvp, "batch": functions.batch}
            module, added, found = passes[name](module, leaves)
        extras += added
    symbols = list(map(ops.symbol_of, functions.generics_of(mlir.functions(module)[0])))
    return module, describe_extras(function, types, symbols, extras) | {"given": [], "leaves": found}


def compile_function(
    function: Definition,
    dtypes: Sequence[str],
    device: str,
    cpus: Sequence[str],
    training: Training | None = None,
    is_tunable: bool = False,
    as_objects: bool = False,
    nan_checks: bool = False,
) -> tuple[Compiled, int]:
    """Also gives the number of kernels in the usual plan. CUDA kernels are still only source.

    Code that `is_tunable` holds every candidate, and asks the runtime which to take. With `as_objects`, its
    `libraries` are object files, which a C library can link. Code with `nan_checks` finds the op that makes the first NaN.
    """
    with session():
        module, gradient = _built(function, dtypes, training, device, nan_checks)
        module = pipeline.lower(module, device, is_tunable=is_tunable, cpu=target.CPUS[cpus[-1]])
        variants = {cpu: pipeline.generate(module, device, target.CPUS[cpu]) for cpu in cpus}
        code, finish = variants[cpus[0]], library.object_code if as_objects else library.link
        libraries = {cpu: finish(each.module, target.CPUS[cpu]) for cpu, each in variants.items()}
        listed = [CudaKernel(k.triton, {}, k.lines, k.candidate) for k in code.kernels]
        compiled = Compiled(
            libraries, code.sites, code.externs, listed, gradient, code.choices, workloads=code.workloads
        )
        kernels = sum(kernel.instead is None for kernel in summarise_kernels(module))
        del module, variants, code
    with contextlib.suppress(AttributeError):  # Only glibc has this, and it would keep all that MLIR and LLVM freed.
        ctypes.CDLL(None).malloc_trim(0)
    return compiled, kernels


def unbatched_loops(function: Definition) -> list[tuple[tuple[str, int, int], str]]:
    """Gives the file, the line and the column of each comprehension that stays a loop, and the reason."""
    with session():
        module = pipeline.lower(_built(function, list(map(str, function.default_dtypes)), None, "cpu")[0], "cpu", "ss")
        return [(mlir.positions(at)[0], problem) for at, problem in obstacles(mlir.functions(module)[0])]


def _is_wanted(code: Compiled, kernel: CudaKernel, architecture: str) -> bool:
    """Of the candidates, only those that tuning has picked are."""
    picks = (list(enumerate(found["picks"])) for found in code.tunings if found["architecture"] == architecture)
    return not kernel.candidate or any(kernel.candidate in pairs for pairs in picks)


def with_cubins(code: Mapping[Key, Compiled], architectures: Sequence[str]) -> dict[Key, Compiled]:
    jobs = [
        (k.triton, a) for each in code.values() for k in each.kernels for a in architectures if _is_wanted(each, k, a)
    ]
    cubins = compile_kernels(jobs) if jobs else {}

    def completed(kernel: CudaKernel) -> CudaKernel:
        own = {name: cubin for name in architectures if (cubin := cubins.get((kernel.triton, name)))}
        return replace(kernel, architectures=own)

    return {key: replace(compiled, kernels=list(map(completed, compiled.kernels))) for key, compiled in code.items()}


def _describe_kernels(name: str, module: ir.Module) -> str:
    kernels = summarise_kernels(module)
    lines = [f"{name}: {count(sum(kernel.instead is None for kernel in kernels), 'kernel')}"]
    for kernel in kernels:
        plan = f", only when {kernel.instead}" if kernel.instead else ""
        lines += [
            f"  {count(kernel.steps, 'stage')} from {', '.join(kernel.lines)}{plan}",
            f"    ends because {kernel.reason}",
        ]
    return "\n".join(lines)


def show_stage(stage: str, instances: Sequence[Instance], device: str, cpu: str, architecture: str) -> str:
    with session():
        modules = [
            pipeline.lower(
                _built(*instance, device)[0],
                device,
                stage if stage in pipeline.MLIR_STAGES else "tiled",
                cpu=target.CPUS[cpu],
            )
            for instance in instances
        ]
        names = [entry_name("_".join([f.name, *dtypes]), training) for f, dtypes, training in instances]
        if stage == "kernels":
            return "\n".join(map(_describe_kernels, names, modules))
        if stage in pipeline.MLIR_STAGES:
            return "\n".join(map(printer.print_module if stage == "ss" else mlir.print_module, modules))
        generated = [pipeline.generate(module, device, target.CPUS[cpu]) for module in modules]
        if stage == "llvm":
            return "\n".join(f"// {name}\n{code.module}" for name, code in zip(names, generated, strict=True))
        if stage == "asm":
            return "\n".join(
                f"# {name}\n{library.disassemble(code.module, target.CPUS[cpu])}"
                for name, code in zip(names, generated, strict=True)
            )
    kernels = [
        (f"{name}, kernel {i}", kernel.triton)
        for name, code in zip(names, generated, strict=True)
        for i, kernel in enumerate(code.kernels)
    ]
    if stage == "triton":
        return "\n".join(f"# {title}\n{kernel.source}" for title, kernel in kernels)
    cubins = compile_kernels((kernel, architecture) for _, kernel in kernels)
    return "\n".join(f"// {title}\n{cubin.ptx}" for title, kernel in kernels if (cubin := cubins[kernel, architecture]))
