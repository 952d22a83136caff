"""The compiled backends agree with the PyTorch one on generated programs: the same results and gradients, or the same error."""

import os
import warnings
from unittest import mock

import pytest
import torch
from generator import Program
from guarded import guarded
from hypothesis import given, note, settings
from hypothesis import strategies as st

import shapescript
from shapescript import modules
from shapescript.runtime.entries import supported_cpus

LONG = os.environ.get("SHAPESCRIPT_FUZZ") == "long"


def outcome(function, arguments):
    try:
        result = function(*arguments)
    except (shapescript.ShapeError, shapescript.DomainError) as error:
        return f"{type(error).__name__}: {error}"
    return result if isinstance(result, tuple) else (result,)


def compile_quietly(source, backend):
    with warnings.catch_warnings(action="ignore"):
        return shapescript.compile(source, backend=backend).f


def tolerance(everything):
    """Rounding anywhere is relative to the largest value, at the coarsest precision, in the whole program."""
    floats = [x for x in everything if x.is_floating_point()]
    largest = max((float(x.double().nan_to_num(0, 0, 0).abs().max()) for x in everything if x.numel()), default=0)
    precision = max(torch.finfo(x.dtype).eps for x in floats)
    return (4 if precision > 1e-4 else 200) * precision * max(largest, 1)


def guarded_arguments(program, largest):
    arguments = program.arguments(largest)
    note([tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in arguments])
    return [guarded(x) if isinstance(x, torch.Tensor) and x.is_contiguous() else x for x in arguments]


def check_agreement(program, backend, largest):
    source = program.source(program.results)
    note(source)
    ours, oracle = (compile_quietly(source, name) for name in (backend, "torch"))
    everything = compile_quietly(program.source(program.variables), "torch")
    for _ in range(3):
        arguments = guarded_arguments(program, largest)
        before = [x.clone() for x in arguments[:-2]]
        got, want = outcome(ours, arguments), outcome(oracle, arguments)
        assert all(map(torch.equal, before, arguments))
        if isinstance(want, str) or isinstance(got, str):
            assert got == want
            continue
        for variable, a, b in zip(program.results, got, want, strict=True):
            assert a.is_contiguous()
            slack = 0 if variable.exact else tolerance(outcome(everything, arguments))
            torch.testing.assert_close(a, b, rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize("share", range(4))
@settings(max_examples=500 if LONG else 12)
@given(random=st.randoms(use_true_random=True))
def test_native(share, random):
    random.seed(random.getrandbits(64) + share)
    with mock.patch.object(modules, "supported_cpus", return_value=[random.choice(supported_cpus())]):
        check_agreement(Program(random), "native", largest=67)


@pytest.mark.parametrize("share", range(2))
@settings(max_examples=150 if LONG else 10)
@given(random=st.randoms(use_true_random=True))
def test_interpreter(share, random):
    random.seed(random.getrandbits(64) + share + 4)
    check_agreement(Program(random), "cuda-interpreter", largest=17)


def gradients(function, arguments, wanted, seed):
    """Of the results' sum under random weights. One that nothing reaches is zero."""
    arguments = [x.detach().requires_grad_() if i in wanted else x for i, x in enumerate(arguments)]
    generator, loss = torch.Generator().manual_seed(seed), torch.zeros((), requires_grad=True)
    for result in outcome(function, arguments):
        loss = loss + (result.double() * torch.randint(-4, 5, result.shape, generator=generator) / 4).sum()
    return torch.autograd.grad(loss, [arguments[i] for i in wanted], materialize_grads=True)


def check_gradients(program, backend, largest):
    floats = [v for v in program.variables if v.type.dtype.is_float]
    source = program.source(list({v.name: v for v in (*floats[-2:], *program.results)}.values()))
    wanted = [i for i, (_, dtype, _) in enumerate(program.parameters) if dtype == program.float]
    wanted = program.random.sample(wanted, program.random.randint(1, len(wanted)))
    note(f"{source}gradients of {wanted}")
    ours, oracle = (compile_quietly(source, name) for name in (backend, "torch"))
    everything = compile_quietly(program.source(program.variables), "torch")
    for seed in range(3):
        arguments = guarded_arguments(program, largest)
        values = outcome(everything, arguments)
        if isinstance(values, str):
            continue
        got, want = (gradients(function, arguments, wanted, seed) for function in (ours, oracle))
        # Where 0 meets infinity, whether that gives NaN depends on the order of the arithmetic.
        if all(x.isfinite().all() for x in (*values, *want)):
            terms = max(x.numel() for x in values)  # how many roundings may add up in one element
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance([*values, *want]) * max(terms, 1) ** 0.5)


@pytest.mark.parametrize("share", range(2))
@settings(max_examples=300 if LONG else 4)
@given(random=st.randoms(use_true_random=True))
def test_native_gradients(share, random):
    random.seed(random.getrandbits(64) + share + 6)
    check_gradients(Program(random, for_gradients=True), "native", largest=37)


@settings(max_examples=100 if LONG else 3)
@given(random=st.randoms(use_true_random=True))
def test_interpreter_gradients(random):
    random.seed(random.getrandbits(64) + 8)
    check_gradients(Program(random, for_gradients=True), "cuda-interpreter", largest=13)
