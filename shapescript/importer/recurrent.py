"""Keeps LSTMs and GRUs as loops, which PyTorch's tracing would unroll for one length.

Each layer and direction becomes a call of `std.nn`'s function. In an exported graph, an operator of our own stands
for that call until its rule writes it. Under `torch.compile` the function is called as it is, with its own gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from shapescript import api
from shapescript.importer.rules.registry import Step, rule
from shapescript.importer.terms import Term

# Takes a sequence with its batch first, the states and the four weights. Gives `h` after each step, and the last states.
Layer = Callable[[Tensor, list[Tensor], list[Tensor]], Sequence[Tensor]]
LIBRARY = ("LSTM", "GRU", "lstm", "gru")
_FIELDS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
_SOURCE = """\
from std.nn import LSTM, GRU, lstm, gru

fn lstm_layer[T: float](x: T[b n i], h: T[b u], c: T[b u], p: T LSTM(i, u)) -> (T[b n u], T[b u], T[b u]):
    return lstm(x, h, c, p)

fn gru_layer[T: float](x: T[b n i], h: T[b u], p: T GRU(i, u)) -> (T[b n u], T[b u]) = gru(x, h, p)
"""


@torch.library.custom_op("shapescript_import::recurrent_layer", mutates_args=())
def _traced_layer(x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    return list(_compiled_layer("native", x, states, weights))


@_traced_layer.register_fake
def _(x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], states[0].shape[1]), *(state.new_empty(state.shape) for state in states)]


@rule("shapescript_import.recurrent_layer")
def _write_layer(step: Step, x: Term, states: Sequence[Term], weights: Sequence[Term]) -> list[Term]:
    name = "lstm" if len(states) == 2 else "gru"
    given = ", ".join(map(format, [x, *states]))
    return step.body.let(f"{name}({given}, {name.upper()}({', '.join(map(format, weights))}))").members


@functools.cache
def _library(backend: str) -> ModuleType:
    return api.compile(_SOURCE, "recurrent", backend=backend)


def _compiled_layer(backend: str, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> Sequence[Tensor]:
    function = _library(backend).lstm_layer if len(states) == 2 else _library(backend).gru_layer
    found: Sequence[Tensor] = function(x, *states, dict(zip(_FIELDS, weights, strict=True)))
    return found


def _stacked(
    layer: Layer,
    x: Tensor,
    start: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_two_way: bool,
    is_batch_first: bool,
) -> Any:
    """Has the parameters of `torch.lstm` and `torch.gru`, after the first."""
    starts, count, directions = (
        [start] if isinstance(start, Tensor) else list(start),
        2 + 2 * has_biases,
        1 + is_two_way,
    )
    if len(weights) != count * layers * directions:  # An LSTM with projections has a fifth weight.
        return NotImplemented
    x, lasts = x if is_batch_first else x.transpose(0, 1), []
    for first in range(0, layers * directions, directions):
        x, outputs = torch.dropout(x, dropout, True) if first and dropout and is_training else x, []
        for i in range(first, first + directions):
            own = list(weights[i * count : (i + 1) * count])
            own += [own[0].new_zeros(own[0].shape[0]) for _ in range(4 - count)]
            output, *last = layer(x.flip(1) if i > first else x, [each[i] for each in starts], own)
            outputs.append(output.flip(1) if i > first else output)
            lasts.append(last)
        x = torch.cat(outputs, 2)
    return x if is_batch_first else x.transpose(0, 1), *map(torch.stack, zip(*lasts, strict=True))


DECOMPOSITIONS = dict.fromkeys(
    (torch.ops.aten.lstm.input, torch.ops.aten.gru.input), functools.partial(_stacked, _traced_layer)
)


def _is_padded_call(function: object, arguments: Sequence[Any]) -> bool:
    """A call on a packed sequence has a tensor or a list in the place of `has_biases`."""
    return function in (torch.lstm, torch.gru) and len(arguments) == 9 and isinstance(arguments[3], bool)


class KeepingLoops(torch.overrides.TorchFunctionMode):
    """Under this mode, `torch.export` does not fix a sequence's length, as it would to find a layer's shapes."""

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        found = _stacked(_traced_layer, *arguments) if _is_padded_call(function, arguments) else NotImplemented
        return function(*arguments, **keywords or {}) if found is NotImplemented else found


def keep_loops(graph: fx.GraphModule, backend: str) -> None:
    """Replaces the calls of `torch.lstm` and `torch.gru` in a graph from Dynamo. Those on packed sequences stay."""

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        def recurrent(*arguments: Any) -> Any:
            found = _stacked(functools.partial(_compiled_layer, backend), *arguments)
            return original(*arguments) if found is NotImplemented else found

        return recurrent

    for node in graph.graph.nodes:
        if _is_padded_call(node.target, node.args):
            _library(backend)  # Its operators must be defined before tracing starts.
            node.target = replacement(node.target)
    graph.recompile()
