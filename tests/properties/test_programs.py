"""The compiled backends agree with the PyTorch one on generated programs: the same results, or the same error."""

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


def check_agreement(program, backend, largest):
    source = program.source(program.results)
    note(source)
    ours, oracle = (compile_quietly(source, name) for name in (backend, "torch"))
    everything = compile_quietly(program.source(program.variables), "torch")
    for _ in range(3):
        arguments = program.arguments(largest)
        note([tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in arguments])
        arguments = [guarded(x) if isinstance(x, torch.Tensor) and x.is_contiguous() else x for x in arguments]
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
