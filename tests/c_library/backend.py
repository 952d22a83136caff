"""With `pytest --c-library ARCH`, each function of the native backend is built as a C library, and called there."""

import contextlib
import functools
import itertools
from types import ModuleType, SimpleNamespace

import pytest
import torch

from c_library.binding import Binding
from shapescript import ahead_of_time, modules, sources
from shapescript.c_library import building
from shapescript.runtime import errors
from shapescript.runtime.call import tensors
from shapescript.runtime.call.checked import CheckedCall
from shapescript.runtime.call.checker import Checker
from shapescript.runtime.call.frozen import unwrapped
from shapescript.runtime.call.function import BaseFunction
from shapescript.runtime.call.slots import SlotTable
from shapescript.runtime.values import nest


class OneFunction:
    """A checked module that shows only one function, for one choice of dtypes."""

    def __init__(self, module, name, dtypes):
        self.module, self.functions = module, {name: module.functions[name]}
        self.program = SimpleNamespace(modules=module.program.modules, defines=dtypes)

    def __getattr__(self, name):
        return getattr(self.module, name)


class Substitute(torch.autograd.Function):
    """Gives the library's value, with the gradient of PyTorch's."""

    forward = staticmethod(lambda context, ours, theirs: ours.clone())
    backward = staticmethod(lambda context, given: (None, given))


class LibraryFunction(BaseFunction):
    """Python converts the arguments, as a C library takes only exact ones.

    A library has no gradients, so those come from `twin`, on the torch backend. A test of them still checks its values.
    """

    def __init__(self, native, build, twin):
        super().__init__(native._spec, ["cpu"])
        self.native, self.build, self.twin = native, functools.cache(build), twin

    def __call__(self, /, *arguments, **keywords):
        if torch.compiler.is_dynamo_compiling():  # `torch.compile` cannot see into a library.
            return self.native(*arguments, **keywords)
        return super().__call__(*arguments, **keywords)

    def _run(self, given):
        given = unwrapped(given)
        if not (torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in given)):
            return self.run_library(given)
        copies = [x.clone() if i in SlotTable(self._spec, given).changed else x for i, x in enumerate(given)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # A test must not see what it saves.
            # Compiled code gives every input a gradient, even one that the result does not depend on.
            zero = sum(x.flatten()[:0].sum() for x in given if getattr(x, "requires_grad", False))
            pairs = zip(self.run_library(given), self.twin()._run(tuple(copies)), strict=True)
            return [
                Substitute.apply(x, y + zero) if torch.is_tensor(y) and y.is_floating_point() else x for x, y in pairs
            ]

    def run_library(self, given):
        spec = self._spec
        call = CheckedCall(spec, SlotTable(spec, given), given, Checker(["cpu"]))
        binding = self.build(spec.name, tuple(zip(spec.variables, call.dtypes, strict=True)))
        if spec.name not in binding.declarations.functions:
            pytest.skip("a C library cannot call Python")
        leaves = [tensors.plain(x) if isinstance(x, torch.Tensor) else x for x in call.leaves]
        if spec.is_random:
            binding.context = (0, 0, 0, 0, 0, False, state_before(int(leaves[-1])))
        rest = iter(leaves)
        arguments = [nest(p.spec, rest, as_dict) for p in spec.parameters]
        try:
            results = binding.call_for_leaves(spec.name, *arguments)
        except tuple(errors.CHECK_ERRORS.values()) as error:
            errors.raise_at(type(error), *str(error).split(": ", 1))
        return call.finish(results, [leaves[i] for i in call.table.changed])


def as_dict(name, fields):
    return lambda *parts: dict(zip(fields, parts, strict=True))


def state_before(seed):
    """The state from which SplitMix64 gives this seed next, so that a library draws what PyTorch has drawn."""
    bits = seed << 1
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
    return (bits - 0x9E3779B97F4A7C15) % 2**64


@contextlib.contextmanager
def through_libraries(cpu, server, folder):
    folders = (folder / str(number) for number in itertools.count())

    def fill(module, source, define, checks, backend, real=modules.fill_from_source, **options):
        def build(name, dtypes):
            (output := next(folders)).mkdir()
            targets, only = ahead_of_time.Targets(["cpu"], [cpu], []), OneFunction(checked(), name, dict(dtypes))
            return Binding(building.build(only, targets, checks.values, output), server)

        @functools.cache
        def twin(name):
            return getattr(real(ModuleType(module.__name__), source, define, checks, "torch"), name)

        real(module, source, define, checks, backend, **options)
        if backend == "native":
            interface, checked = sources.open_program(source, dict(define or {}))
            for name in interface["functions"]:
                setattr(module, name, LibraryFunction(getattr(module, name), build, functools.partial(twin, name)))
        return module

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modules, "fill_from_source", fill)
        yield
