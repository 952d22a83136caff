"""Runs each kind of kernel on one device, and compares it with PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from shapescript import api, samples, timing
from shapescript.frontend import program
from shapescript.frontend.source import Source
from shapescript.runtime.errors import DomainError

NAME, TEXT = "doctor", Path(__file__).with_name("checks.ss").read_text(encoding="utf-8")


class Check(NamedTuple):
    title: str
    function: str
    sizes: dict[str, int]
    trains: bool = False


CHECKS = [
    Check("a norm and an activation", "norm", {"m": 300, "d": 768}),
    Check("an f32 product", "product", {"m": 1000, "k": 256, "n": 1024}),
    Check("a product with one row", "product", {"m": 1, "k": 3072, "n": 768}),
    Check("a product of odd sizes", "product", {"m": 33, "k": 2049, "n": 45}),
    Check("a large bf16 product", "half_product", {"m": 3072, "k": 512, "n": 3072}),
    Check("an f64 product", "double_product", {"m": 300, "k": 256, "n": 200}),
    Check("attention and its gradient", "attention", {"h": 3, "n": 200, "m": 200}, trains=True),
    Check("attention with few queries", "attention", {"h": 3, "n": 8, "m": 5000}),
    Check("the softmax of a long row", "chances", {"m": 1, "n": 200_000}),
    Check("a sort and a scan", "ranked", {"n": 100_000}),
    Check("a size that depends on the data", "positive", {"n": 100_000}),
    Check("a lookup and its gradient", "pick", {"v": 50, "d": 72, "k": 3000}, trains=True),
]


def _compare(check: Check, device: str) -> None:
    definition = program.check(Source(f"{NAME}.ss", TEXT)).main.functions[check.function]
    sizes = {name: str(size) for name, size in check.sizes.items()}
    arguments = [x.to(device) for x in samples.sample_arguments(definition, sizes, samples.random_tensor)]
    inputs = [x.requires_grad_() for x in arguments if check.trains and x.is_floating_point()]
    outcomes = []
    for backend in ("native", "native", "torch"):
        result = getattr(api.compile(TEXT, NAME, backend=backend), check.function)(*arguments)
        outcomes.append((result, *(torch.autograd.grad(result, inputs, result.detach()) if inputs else ())))
    api.synchronize()
    first, second, wanted = outcomes
    if (ratio := timing.difference(first, wanted)) > 1:
        raise ArithmeticError(f"it differs from PyTorch by {ratio:.3g} times what rounding allows")
    if not all(map(torch.equal, first, second)):
        raise ArithmeticError("a second call gave other bits")


def _fail_a_check(device: str) -> None:
    pick, table = api.compile(TEXT, NAME).pick, torch.ones(4, 8, device=device)
    try:
        pick(table, torch.tensor([1, 1 << 40], device=device))
        api.synchronize()
    except DomainError as error:
        if f"[1, {1 << 40}]" not in str(error):
            raise ArithmeticError(f"its message has the wrong values: {error}") from None
    else:
        raise ArithmeticError("an index that is out of range was not reported")


def checks_on(device: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each check raises an error that says what is wrong, if anything is."""
    yield from ((check.title, functools.partial(_compare, check, device)) for check in CHECKS)
    yield "a value check that fails", functools.partial(_fail_a_check, device)
