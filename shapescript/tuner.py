"""Times a function's candidates on the device at hand, one choice after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shapescript import timing
from shapescript.runtime.call.entries import Entry
from shapescript.runtime.call.libraries import is_tensor
from shapescript.runtime.errors import Json
from shapescript.runtime.native import NativeFunction
from shapescript.runtime.ssx.compiled import Training

_WORTHWHILE = 0.97  # A smaller gain may be noise.
_HOPELESS = 1.05  # A candidate that is this much slower than the best gets no second try.
_ROUNDS = 3
Call = Callable[[], object]
Progress = Callable[[int, int], None]  # takes the candidates that are done, and all of them


@dataclass
class Tuned:
    """An entry that is being tuned, with the candidate that each of its choices has picked so far."""

    training: Training | None
    entry: Entry
    sizes: list[int]  # the function's generic ones
    picks: list[int]

    def apply(self) -> None:
        self.entry.tune([(self.sizes, self.picks)])

    def to_json(self) -> Json:
        choices = [choice["candidates"] for choice in self.entry.code.choices]
        return {"architecture": self.entry.architecture, "sizes": self.sizes, "picks": self.picks, "choices": choices}


def step_of(function: NativeFunction, arguments: Sequence[Any], trains: bool) -> Call:
    """Gives what is to be timed: one call, or with `trains` a forward and a backward pass for all gradients."""
    leaves = function._flatten(arguments, {})
    tensors = [leaves[i] for i in function._executable.tables.of(leaves).read_only if is_tensor(leaves[i])]
    inputs = [x.requires_grad_() for x in tensors if trains and x.is_floating_point()]
    if not inputs:
        return functools.partial(function, *arguments)

    def step() -> object:
        results = [y for y in function._run(leaves) if getattr(y, "requires_grad", False)]
        return torch.autograd.grad(results, inputs, [y.detach() for y in results], allow_unused=True) if results else ()

    return step


def loaded_entries(function: NativeFunction, arguments: Sequence[Any]) -> Iterator[Tuned]:
    """Gives each entry that a call has loaded, with no candidate picked."""
    known = function._executable.check(function._flatten(arguments, {})).checker.sizes
    sizes = [known[name] for name in function._spec.generics]
    for entry in function._executable.entries.loaded():
        yield Tuned(entry.variant.training, entry, sizes, [0] * len(entry.code.choices))


def search(entries: Sequence[Tuned], seconds: Callable[[], float], progress: Progress) -> tuple[float, float]:
    """Leaves the best picks in each entry. Gives the time without them, and with them."""

    def timed(tuned: Tuned, choice: int, pick: int) -> float:
        tuned.picks[choice] = pick
        tuned.apply()
        return seconds()

    choices = [(tuned, i, len(c["candidates"])) for tuned in entries for i, c in enumerate(tuned.entry.code.choices)]
    done, total = 0, sum(count for *_, count in choices)
    for tuned in entries:
        tuned.apply()
    before = min(seconds() for _ in range(_ROUNDS))
    for tuned, choice, count in choices:
        times = {0: timed(tuned, choice, 0)}
        for pick in range(1, count + 1):
            progress(done := done + 1, total)
            times[pick] = timed(tuned, choice, pick)
        # The close ones take turns, so that a busy moment favours none.
        close = [
            0,
            *sorted((p for p in times if p and times[p] < _HOPELESS * min(times.values())), key=times.__getitem__)[:3],
        ]
        for pick in close * _ROUNDS if min(times.values()) < _WORTHWHILE * times[0] else ():
            times[pick] = min(times[pick], timed(tuned, choice, pick))
        best = min(close, key=times.__getitem__)
        timed(tuned, choice, best if times[best] < _WORTHWHILE * times[0] else 0)
    return before, min(seconds() for _ in range(_ROUNDS))


def timer(step: Call, device: str) -> Callable[[], float]:
    if device != "cpu":
        return functools.partial(timing.gpu_seconds, step)
    timing.keep_freed_memory()
    return functools.partial(timing.cpu_seconds, step, 0.03)
