"""Checks that a compiled backend agrees with the PyTorch one: the same results and gradients, or the same error."""

import contextlib
import warnings
from dataclasses import dataclass, replace
from random import Random
from unittest import mock

import torch
from guarded import guarded
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import shapescript
from generator.programs import PATH, Program
from generator.reference import InDoubles, Rounding, allowed_error
from generator.writer import generate
from shapescript import modules
from shapescript.frontend.emit import exits
from shapescript.lowering import pipeline
from shapescript.lowering.fusion import budget, choices
from shapescript.runtime.call.entries import supported_cpus

# These make no new numbers. One may bring in the infinity that masks a score.
_COPYING = ("empty", "new_empty", "masked_fill", "where", "scalar_tensor", "full", "clone", "_unsafe_view")


class Disagreement(AssertionError):
    pass


class Magnitudes(TorchDispatchMode):
    """Watches the floats that the oracle makes. Rounding is relative to the largest, at the coarsest precision."""

    def __init__(self):
        super().__init__()
        self.largest, self.precision, self.terms, self.is_finite = 1, 0, 1, True

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if not function.__name__.startswith(_COPYING) and not function.is_view:
            for x in tree_leaves(result):
                if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
                    self.largest = max(self.largest, float(x.nan_to_num(0, 0, 0).abs().max()))
                    self.precision = max(self.precision, torch.finfo(x.dtype).eps)
                    self.terms = max(self.terms, x.numel())
                    self.is_finite &= bool(x.isfinite().all())
        return result

    @property
    def tolerance(self):
        return (4 if self.precision > 1e-4 else 200) * self.precision * self.largest


@contextlib.contextmanager
def low_thresholds():
    """Small programs and tensors then take the ways that are meant for large ones."""
    with (
        mock.patch.object(exits, "MOST_PATHS", 1),
        mock.patch.object(choices, "LARGE_WEIGHTS", 4),
        mock.patch.dict(pipeline._BUDGETS, cuda=replace(budget.CUDA, long_row=2)),
    ):
        yield


@dataclass
class Case:
    program: Program
    backend: str
    seed: int
    largest: int  # the greatest size of a generic
    rounds: tuple = (0, 1, 2)

    @classmethod
    def of(cls, seed, backend, for_gradients):
        program = generate(Random(f"{seed} {backend} {for_gradients}"), for_gradients)
        source = program.source().replace("  while ", "  for ")
        # The interpreter is slow at each launch, and nested loops launch most.
        limits = {"native": (67, 17, 7), "cuda-interpreter": (17, 5, 3)}[backend]
        depth = ("  for " in source) + ("        for " in source or ("  for " in source and "fn f_" in source))
        return cls(program, backend, seed, min(limits[depth], 37 if for_gradients else 67))

    def arguments(self, number):
        """New tensors at each call, as a function may change them."""
        arguments = self.program.arguments(f"{self.seed} {number}", self.largest)
        return tree_map_only(torch.Tensor, lambda x: guarded(x) if x.is_contiguous() else x, arguments)

    def __str__(self):
        calls = [tree_map_only(torch.Tensor, torch.Tensor.tolist, self.arguments(i)) for i in self.rounds]
        way = self.backend + " under `low_thresholds`" * (self.seed % 2)
        return f"{self.program.source()}\nOn {way}, with the arguments\n{str(calls)[1:-1][:1500]}"

    def compiled(self, backend):
        with warnings.catch_warnings(action="ignore"):
            return shapescript.compile(self.program.source(), str(PATH.with_suffix("")), backend=backend).f

    def freezing(self, function):
        """Freezes every argument but the first, unless it is `mut`."""
        chosen = [i for i, each in enumerate(self.program.main.parameters) if i and not each.is_mut]
        return lambda *given: function(*(shapescript.freeze(x) if i in chosen else x for i, x in enumerate(given)))

    def outcome(self, function, number, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
        """The results, the arguments afterwards and the gradients, or the error's text."""
        arguments, parameters = self.arguments(number), self.program.main.parameters
        wanted = []
        for i, each in enumerate(parameters * self.program.for_gradients):
            is_wanted = i == 0 or Random(f"{self.seed} {each.name}").random() < 0.7
            if is_wanted and each.dtype == self.program.float and not each.is_mut:
                arguments[i] = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(), arguments[i])
                wanted += tree_leaves(arguments[i])
        torch.manual_seed(number)
        try:
            with forward():
                results = tree_leaves(function(*arguments))
        except (shapescript.ShapeError, shapescript.DomainError) as error:
            return f"{type(error).__name__}: {error}"
        generator, loss = torch.Generator().manual_seed(number), torch.zeros((), requires_grad=True)
        for result in results if wanted else ():
            weights = torch.randint(-4, 5, result.shape, generator=generator) / 4
            loss = loss + (result.double() * weights).sum()
        with backward():
            gradients = torch.autograd.grad(loss, wanted, materialize_grads=True) if wanted else ()
        return results, arguments[: len(parameters)], gradients

    def check(self):
        """Raises unless the backends agree. Gives the number of calls that had values to compare, not errors."""
        with (
            mock.patch.object(modules, "supported_cpus", return_value=[Random(self.seed).choice(supported_cpus())]),
            low_thresholds() if self.seed % 2 else contextlib.nullcontext(),
        ):
            ours, oracle = self.compiled(self.backend), self.compiled("torch")
            ours = ours if self.seed % 3 or self.program.for_gradients else self.freezing(ours)
            return sum(self.compare(ours, oracle, number) for number in self.rounds)

    def compare(self, ours, oracle, number):
        got, main = self.outcome(ours, number), self.program.main
        with Magnitudes() as seen:
            want = self.outcome(oracle, number)
        if isinstance(want, str) or isinstance(got, str):
            if not (isinstance(want, str) and isinstance(got, str) and got == want):
                raise Disagreement(f"errors: {got} and not {want}")
            return False
        for i, (result, a, b) in enumerate(zip(main.results, got[0], want[0], strict=True)):
            assert a.is_contiguous()
            try:
                _expect_close(f"results: {result.name}", a, b, 0 if result.exact else seen.tolerance)
            except Disagreement:
                # A chaotic recurrence magnifies rounding. That shows in PyTorch's own distance from f64.
                if result.exact or isinstance(wide := self.outcome(oracle, number, InDoubles), str):
                    raise
                _expect_close(f"results: {result.name}", a, b, allowed_error(wide[0][i], [b], seen.precision))
        for each, a, b, before in zip(main.parameters, got[1], want[1], self.arguments(number), strict=False):
            slack = seen.tolerance * (each.name in self.program.inexact)
            _expect_close(f"arguments: {each.name}", a, b if each.is_mut else before, slack)
        # Where 0 meets infinity, whether that gives NaN depends on the order of the arithmetic.
        if seen.is_finite:
            _expect_close("gradients: ", got[2], want[2], seen.tolerance * seen.terms**0.5)
        self.compare_with_doubles(got[2], want[2], oracle, number, seen.precision)
        return True

    def compare_with_doubles(self, got, want, oracle, number, precision):
        """A bound from the largest value would let a small gradient be anything. This one is each gradient's own."""
        exact = self.outcome(oracle, number, InDoubles) if got else "there are no gradients"
        if isinstance(exact, str):  # A check may fail in f64, as an extern's does, whose result has the wrong dtype.
            return
        noise = Rounding(precision)
        noisy = [self.outcome(oracle, number, InDoubles, lambda: noise)[2] for _ in range(3)]
        for ours, wide, *rivals in zip(got, exact[2], want, *noisy, strict=True):
            if all(x.isfinite().all() for x in (ours, wide, *rivals)):
                _expect_close("gradients: against f64", ours, wide, allowed_error(wide, rivals, precision))


def _expect_close(subject, got, want, slack):
    try:
        torch.testing.assert_close(got, want, rtol=0, atol=slack, equal_nan=True)
    except AssertionError as error:
        raise Disagreement(f"{subject}\n{error}") from None
