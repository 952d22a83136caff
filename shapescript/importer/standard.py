"""Writes a node as a call of a layer of `std.nn`, where its weights are exactly that layer's struct."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from shapescript.importer import spelling
from shapescript.importer.structs import Part, Path
from shapescript.importer.terms import Term
from shapescript.importer.translation import arguments_of, value_of

aten = torch.ops.aten
FUNCTIONS = ("linear", "project", "embed", "layernorm", "rmsnorm", "batchnorm", "conv1d", "conv2d")
# Each operator's structs, each with its function, and the position of each field among the operator's arguments.
_LAYERS: dict[object, tuple[dict[str, str], dict[str, int]]] = {
    aten.linear.default: ({"Linear": "linear", "Projection": "project"}, {"weight": 1, "bias": 2}),
    aten.embedding.default: ({"Embedding": "embed"}, {"weight": 0}),
    aten.layer_norm.default: ({"LayerNorm": "layernorm"}, {"weight": 2, "bias": 3}),
    aten.rms_norm.default: ({"RMSNorm": "rmsnorm"}, {"weight": 2}),
    aten._native_batch_norm_legit_no_training.default: (
        {"BatchNorm": "batchnorm"},
        {"weight": 1, "bias": 2, "running_mean": 3, "running_var": 4},
    ),
    aten.convolution.default: ({"Conv1d": "conv1d", "Conv2d": "conv2d"}, {"weight": 1, "bias": 2}),
}


def _options(function: str, arguments: list[Any]) -> str | None:
    """The arguments that differ from the function's defaults, or None if it cannot take them."""
    if function.endswith("norm"):
        eps = arguments[{"layernorm": 4, "rmsnorm": 3, "batchnorm": 6}[function]]
        return None if eps is None else f", eps={spelling.number(eps)}" * (eps != 1e-5)
    if not function.startswith("conv"):
        return ""
    stride, padding, dilation, is_transposed, _, groups = arguments[3:]
    # The first two are always written, so that layers which differ in them can share a function.
    given = {"stride": (stride, None), "padding": (padding, None), "dilation": (dilation, 1), "groups": ([groups], 1)}
    if is_transposed or not all(len(set(own)) == 1 and isinstance(own[0], int) for own, _ in given.values()):
        return None
    return "".join(f", {name}={own[0]}" for name, (own, default) in given.items() if own[0] != default)


def call_layer(
    node: fx.Node, paths: Mapping[fx.Node, Path], root: Part, term_of: Callable[[fx.Node | Path], Term]
) -> Term | None:
    """`paths` has the place in `root` of each node that is a weight."""
    if node.target not in _LAYERS or (isinstance(value_of(node), tuple | list) and any(x.args[1] for x in node.users)):
        return None
    (functions, fields), arguments = _LAYERS[node.target], arguments_of(node)
    owner = paths.get(arguments[fields["weight"]], ())[:-1]
    part = root.at(owner)
    if not part or part.standard not in functions:
        return None
    wanted = {name: (*owner, name) if name in part.members else None for name in fields}
    if any((arguments[i] and paths.get(arguments[i], ())) != wanted[name] for name, i in fields.items()):
        return None
    function = functions[part.standard]
    if (options := _options(function, arguments)) is None:
        return None
    x = term_of(arguments[function == "embed"])
    if function == "embed":
        rows = spelling.size(x.body.draft.named(x.body.let(f"{term_of(owner)}.weight").shape[0]))
        x = x.body.let(f"{x}{' to i64' * (str(x.dtype) != 'i64')} as Index({rows})")
    term = x.body.let(f"{function}({x}, {term_of(owner)}{options})")
    term.role = owner[-1] if function in ("linear", "project") else None
    return term
