"""Writes one node of an ATen graph, by its operator's rule."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from shapescript.dialect import sizes
from shapescript.dialect.types import Axis, TensorType
from shapescript.importer import arithmetic, layouts, spelling
from shapescript.importer.rules import Step, find_rule
from shapescript.importer.spelling import Unsupported
from shapescript.importer.symbols import Symbols, expression
from shapescript.importer.terms import Body, Term

_FRAME = re.compile(r'File "(.*)", line (\d+).*\n *(.*)')
_ON_NUMBERS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "truediv": "{} / {}",
    "pow": "({} * 1.0) ** {}",
    "neg": "-{}",
    "sym_float": "{} * 1.0",
    "sym_max": "maximum({}, {})",
    "sym_min": "minimum({}, {})",
    "_sym_sqrt": "sqrt({})",
    "_sym_log2": "log2({})",
}


def value_of(node: fx.Node) -> Any:
    """The fake tensor, the symbolic number or the tuple of them that tracing found for a node."""
    return node.meta.get("val")


def _own_frames(node: fx.Node) -> list[tuple[str, str, str]]:
    """The file, the line and the text of each call that led to a node. PyTorch's own are left out if there are others."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)] or frames


def origin_of(node: fx.Node) -> str | None:
    """The `file.py:line` that a node comes from, with no character that could end a comment."""
    named = (re.sub(r"[^\w.-]", "_", os.path.basename(path)) + f":{line}" for path, line, _ in _own_frames(node)[-1:])
    return next((origin for origin in named if ".py:" in origin), None)


def describe(node: fx.Node, problem: object) -> str:
    """Names a node's operator and the Python line that it comes from, which is the last outside PyTorch itself."""
    own = _own_frames(node)
    # An operator that writes in place has been wrapped in one that copies first.
    target = node.args[0] if "auto_functionalized" in str(node.target) else node.target
    name = target if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", node.name)
    place = f" at {own[-1][0]}:{own[-1][1]} (`{own[-1][2]}`)" if own else ""
    return f"`{name}`{place}: {problem}"


def written_type(symbols: Symbols, body: Body, value: Any, order: Sequence[int] = ()) -> str:
    """The type of a parameter that takes `value`, or its permutation by `order`."""
    if not isinstance(value, torch.Tensor):
        kinds = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
        if type(value) not in kinds:
            raise Unsupported(f"it takes a {type(value).__name__}")
        return kinds[type(value)]
    if value.layout is not torch.strided or value.is_nested:
        raise Unsupported("it takes a sparse or nested tensor")
    axes = tuple(Axis(symbols.size(body, value.shape[i])) for i in order or range(value.dim()))
    return spelling.tensor_type(TensorType(spelling.our_dtype(value.dtype), axes))


def conform(symbols: Symbols, x: Term, value: torch.Tensor) -> Term:
    """Gives a rule's result the dtype and the sizes that PyTorch found. A rule may leave axes of 1 to this."""
    body, new = x.body, {}
    x = arithmetic.cast(x, spelling.our_dtype(value.dtype))
    for i, expr in enumerate(map(expression, value.shape)):
        if expr.is_Symbol and expr not in symbols.known:
            new[i] = symbols.name(expr)
    if new:
        x = body.claim_fresh(x, [new.get(i) or symbols.size(body, size) for i, size in enumerate(value.shape)])
        symbols.learn(value.shape[i] for i in new)
    shape = [symbols.size(body, size) for size in value.shape]
    x = x if x.rank == len(shape) else layouts.reshape(x, shape)
    # A size such as `Width / 12` may stand for 32. If the value has a dim of its own, it is that or a number.
    wanted = (
        own if (size == size.concrete() or own == own.concrete()) and sizes.equal(own, size) else size
        for own, size in zip(x.shape, shape, strict=True)
    )
    return layouts.with_shape(x, list(wanted))


def arguments_of(node: fx.Node) -> list[Any]:
    """One value for each parameter of the operator's schema."""
    assert isinstance(node.target, torch._ops.OpOverload)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(p.name, p.default_value) for p in rest)]


def _argument(symbols: Symbols, body: Body, source: fx.Node, term_of: Callable[[fx.Node], Any]) -> Any:
    """A node's value as a rule takes it."""
    value = value_of(source)
    if isinstance(value, torch.SymInt) and (
        (expr := expression(value)) in symbols.known or expr.free_symbols <= symbols.known
    ):
        size = symbols.size(body, value)
        return size if size.constant is None else size.constant
    return value if isinstance(value, int | float) else term_of(source)


def translate_number(symbols: Symbols, body: Body, node: fx.Node, term_of: Callable[[fx.Node], Any]) -> Term:
    """Writes Python's arithmetic on numbers that are no sizes, such as `1 / math.sqrt(n)`."""
    if (template := _ON_NUMBERS.get(getattr(node.target, "__name__", ""))) is None:
        raise Unsupported(f"it takes a number from `{getattr(node.target, '__name__', node.name)}`")
    operands: Any = fx.node.map_arg(node.args, lambda source: _argument(symbols, body, source, term_of))
    return body.let(template.format(*map(arithmetic.spell, operands)))


def translate(symbols: Symbols, body: Body, node: fx.Node, term_of: Callable[[fx.Node], Any]) -> Any:
    """Gives a term, or a list with a term for each result that is used. `term_of` gives those of earlier nodes."""

    def argument(source: fx.Node) -> Any:
        return _argument(symbols, body, source, term_of)

    if node.target is operator.getitem:
        source, index = node.args
        assert isinstance(source, fx.Node)
        return term_of(source)[index]
    if (rule := find_rule(node.target)) is None:
        raise Unsupported("there is no rule for it")
    value = value_of(node)
    values = list(value) if isinstance(value, tuple | list) else [value]
    used = {user.args[1] for user in node.users} if isinstance(value, tuple | list) else {0}
    for each in (*values, *map(value_of, node.all_input_nodes)):
        if isinstance(each, torch.Tensor):
            spelling.our_dtype(each.dtype)
            if each.layout is not torch.strided or each.is_nested:
                raise Unsupported("it works on a sparse or nested tensor")
    step = Step(body, node, values, lambda size: symbols.size(body, size), argument)
    if all(each is None or any(expression(size) == 0 for size in each.shape) for each in values):
        made: Any = [step.zeros(i) if i in used else None for i in range(len(values))]
    else:
        made = rule(step, *fx.node.map_arg(arguments_of(node), argument))
    made = [made] if isinstance(made, Term) else list(made)
    results = [
        conform(symbols, made[i], each) if i in used and each is not None else None for i, each in enumerate(values)
    ]
    return results if isinstance(value, tuple | list) else results[0]
