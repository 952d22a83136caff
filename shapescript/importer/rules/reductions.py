"""Operators that combine, order or normalise the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from shapescript.dialect import sizes
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType
from shapescript.importer import layouts, spelling
from shapescript.importer.arithmetic import Operand, along, apply, arange, cast, reduce
from shapescript.importer.rules.registry import Step, constant, positions, rule
from shapescript.importer.terms import Term

Dims = int | Sequence[int] | None


def with_axis(x: Term, dim: int) -> tuple[Term, int]:
    """PyTorch lets `dim` be 0 or -1 for a tensor with no axes."""
    return (x, dim % x.rank) if x.rank else (layouts.unsqueeze(x, 0), 0)


def _declare(names: str, function: str, takes_dims: bool = True) -> None:
    @rule(names)
    def write(step: Step, x: Term, dims: Any = None, *_: Any) -> Term:
        dtype = DType.BOOL if function in ("any", "all") else x.dtype if function.startswith("arg") else step.dtype
        if function in ("any", "all") and dims == []:
            return cast(x, dtype)
        return reduce(function, cast(x, dtype), positions(x, dims if takes_dims else None))


_declare("sum.dim_IntList prims.sum", "sum")
_declare("mean.dim", "mean")
_declare("prod.dim_int prims.prod", "prod")
for _name in ("sum", "mean", "prod", "max", "min"):
    _declare(f"{_name}.default", _name, takes_dims=False)
for _name in ("max", "min"):
    _declare(f"a{_name} prims.a{_name}", _name)
for _name in ("any", "all", "argmax", "argmin", "logsumexp"):
    _declare(_name, _name)


def _declare_extreme(name: str) -> None:
    @rule(f"{name}.dim")
    def write(step: Step, x: Term, dim: int, *_: Any) -> list[Term]:
        return [reduce(function, x, positions(x, dim)) for function in (name, f"arg{name}")]


_declare_extreme("max")
_declare_extreme("min")


@rule("var.correction prims.var")
def variance(step: Step, x: Term, dims: Dims, correction: Operand | None, *_: Any) -> Term:
    over, correction = positions(x, dims), 1 if correction is None else constant(correction, "the correction")
    result = reduce("var", cast(x, x.dtype.working), over)
    if correction == 0:
        return result
    count = sizes.product(x.shape[i] for i in over)
    if (number := count.constant) is not None:
        return apply("{} * {}", result, number / (number - correction) if number > correction else math.inf)
    return apply("{0} * ({1} / maximum({1} - {2}, 0.0))", result, count, float(correction))


@rule("var.dim")
def variance_along(step: Step, x: Term, dims: Dims, is_unbiased: bool, *_: Any) -> Term:
    return variance(step, x, dims, int(is_unbiased))


@rule("var_mean.correction")
def variance_and_mean(step: Step, x: Term, dims: Dims, correction: Operand | None, *_: Any) -> list[Term]:
    return [variance(step, x, dims, correction), reduce("mean", x, positions(x, dims))]


def _declare_along(names: str, function: str) -> None:
    @rule(names)
    def write(step: Step, x: Term, dim: int, *_: Any) -> Term:
        x, axis = with_axis(cast(x, step.dtype), dim)
        return along(function, x, [axis])


_declare_along("_softmax softmax.int", "softmax")
_declare_along("_log_softmax log_softmax.int", "log_softmax")
_declare_along("cumsum", "cumsum")
_declare_along("cumprod", "cumprod")


def _declare_running(name: str, is_minimum: bool) -> None:
    @rule(name)
    def write(step: Step, x: Term, dim: int) -> list[Term]:
        x, axis = with_axis(x if x.dtype.is_float else cast(x, DType.I64), dim)
        flip = ("-{}" if x.dtype.is_float else "~{}") if is_minimum else "{}"
        values = apply(flip, along("cummax", apply(flip, x), [axis]))
        places = apply(
            "where(({0} == {1}) | ({0} != {0}), {2}, 0)", x, values, arange(x.body, x.shape[axis], axis, x.rank)
        )
        return [values, along("cummax", places, [axis])]


_declare_running("cummax", is_minimum=False)
_declare_running("cummin", is_minimum=True)


@rule("logcumsumexp")
def logcumsumexp(step: Step, x: Term, dim: int) -> Term:
    x, axis = with_axis(cast(x, x.dtype.working), dim)
    type_ = f"{x.dtype}[...]"
    total = "where(a == b, a + log(2.0), maximum(a, b) + log1p(exp(-abs(a - b))))"
    function = step.body.draft.declare("fn", "log_add_exp", f"(a: {type_}, b: {type_}) -> {type_} = {total}\n")
    x, name = layouts.over(x, [axis])
    return step.body.let(f"scan({function}, {x}, over={name})")


@rule("sort.default")
def sort(step: Step, x: Term, dim: int, is_descending: bool) -> list[Term]:
    x, axis = with_axis(x, dim)
    return along("sort", x, [axis], options=", descending=true" * is_descending).members


@rule("sort.stable")
def stable_sort(step: Step, x: Term, _: bool, dim: int, is_descending: bool) -> list[Term]:
    return sort(step, x, dim, is_descending)


@rule("kthvalue")
def kthvalue(step: Step, x: Term, k: Size | int, dim: int, _: bool) -> list[Term]:
    x, axis = with_axis(x, dim)
    return [x.body.let(f"{each}[{':, ' * axis}{spelling.size(k - 1)}]") for each in sort(step, x, axis, False)]


@rule("median.dim")
def median_along(step: Step, x: Term, dim: int, _: bool) -> list[Term]:
    """The lower of two middle elements, or the first NaN if there is one."""
    x, axis = with_axis(x, dim)
    value, place = kthvalue(step, x, (x.shape[axis] + 1) // 2, axis, False)
    greatest, at = reduce("max", x, [axis]), reduce("argmax", x, [axis])
    return [apply("where(isnan({}), {}, {})", greatest, *pair) for pair in ((greatest, value), (at, place))]


@rule("median.default")
def median(step: Step, x: Term) -> Term:
    return median_along(step, layouts.flatten(x), 0, False)[0]


@rule("topk")
def topk(step: Step, x: Term, k: Size | int, dim: int, is_largest: bool, _: bool) -> list[Term]:
    x, axis = with_axis(x, dim)
    if is_largest:
        return along("topk", x, [axis], f", {spelling.size(k)}").members
    return [x.body.let(f"{each}[{':, ' * axis}:{spelling.size(k)}]") for each in sort(step, x, axis, False)]
