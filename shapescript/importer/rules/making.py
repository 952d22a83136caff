"""Operators that make a tensor from sizes and numbers, random ones included."""

from __future__ import annotations

from typing import Any

from shapescript.dialect.sizes import Size
from shapescript.dialect.types import Axis, DType
from shapescript.importer import layouts, spelling
from shapescript.importer.arithmetic import Operand, apply, apply_in, arange, cast, full, where
from shapescript.importer.rules.registry import Step, constant, rule
from shapescript.importer.spelling import Unsupported
from shapescript.importer.terms import Term


@rule(
    "empty empty_strided empty_permuted empty_like new_empty new_empty_strided zeros zeros_like new_zeros _efficientzerotensor"
)
def zeros(step: Step, *_: Any) -> Term:
    return step.zeros()


@rule("ones ones_like new_ones")
def ones(step: Step, *_: Any) -> Term:
    return full(step.body, step.shape, step.dtype, 1)


@rule("full full_like fill")
def filled(step: Step, _: Any, value: Operand, *__: Any) -> Term:
    return full(step.body, step.shape, step.dtype, value)


@rule("scalar_tensor")
def scalar_tensor(step: Step, value: Operand, *_: Any) -> Term:
    return full(step.body, [], step.dtype, value)


@rule("arange.start_step")
def arange_(step: Step, start: Operand, _: Operand, stride: Operand, *__: Any) -> Term:
    x = arange(step.body, step.shape[0])
    if any(isinstance(v, float) or (isinstance(v, Term) and v.dtype.is_float) for v in (start, stride)):
        x = cast(x, DType.F64 if step.dtype.is_float else DType.I64)
    x = x if stride == 1 else apply_in(step.body, x.dtype, "{} * {}", x, stride)
    return x if start == 0 else apply_in(step.body, x.dtype, "{} + {}", x, start)


@rule("arange.default")
def arange_from_zero(step: Step, *_: Any) -> Term:
    return arange(step.body, step.shape[0])


@rule("arange.start")
def arange_from(step: Step, start: Operand, end: Operand, *_: Any) -> Term:
    return arange_(step, start, end, 1)


@rule("prims.iota")
def iota(step: Step, length: Size, start: Operand, stride: Operand, *_: Any) -> Term:
    return arange_(step, start, length, stride)


def _drawn(step: Step, function: str, dtype: DType) -> Term:
    if step.node.kwargs.get("generator") is not None:
        raise Unsupported("it has a generator of its own")
    return step.body.let(f"{function}({dtype}{spelling.shape(map(Axis, step.shape))})")


@rule("rand rand_like")
def rand(step: Step, *_: Any) -> Term:
    return _drawn(step, "uniform", step.dtype)


@rule("randn randn_like")
def randn(step: Step, *_: Any) -> Term:
    return _drawn(step, "normal", step.dtype)


@rule("uniform")
def uniform(step: Step, _: Term, low: float, high: float, *__: Any) -> Term:
    return apply("{0} * ({2} - {1}) + {1}", rand(step), low, high)


@rule("normal_functional")
def normal(step: Step, _: Term, mean: float, deviation: float, *__: Any) -> Term:
    return apply("{} * {} + {}", randn(step), deviation, mean)


@rule("randint.default")
def randint(step: Step, high: Operand, *_: Any) -> Term:
    return randint_from(step, 0, high)


@rule("randint.low")
def randint_from(step: Step, low: Operand, high: Operand, *_: Any) -> Term:
    return apply("(floor({0} * ({2} - {1})) to i64) + {1}", _drawn(step, "uniform", DType.F64), low, high)


@rule("randint_like.default")
def randint_like(step: Step, _: Term, high: Operand, *__: Any) -> Term:
    return randint_from(step, 0, high)


@rule("randint_like.low_dtype")
def randint_like_from(step: Step, _: Term, low: Operand, high: Operand, *__: Any) -> Term:
    return randint_from(step, low, high)


@rule("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float")
def normal_around(step: Step, mean: Operand, deviation: Operand, *_: Any) -> Term:
    return apply_in(step.body, step.dtype, "{} * {} + {}", randn(step), deviation, mean)


@rule("randperm")
def randperm(step: Step, *_: Any) -> Term:
    return step.body.let(f"sort({_drawn(step, 'uniform', DType.F64)})").members[1]


@rule("bernoulli.default bernoulli.p bernoulli.Tensor")
def bernoulli(step: Step, x: Term, *rest: Any) -> Term:
    return apply_in(step.body, DType.F32, "{} < {}", _drawn(step, "uniform", DType.F32), rest[0] if rest[1:] else x)


@rule("native_dropout")
def native_dropout(step: Step, x: Term, p: float, is_training: bool | None) -> list[Term]:
    if is_training is False or not constant(p, "the probability"):
        return [x, full(step.body, x.shape, DType.BOOL, True)]
    kept = apply("{} >= {}", _drawn(step, "uniform", DType.F32), p)
    scaled = apply("{} * {}", cast(x, x.dtype.working), 1 / (1 - p) if p < 1 else 0.0)
    return [where(layouts.with_shape(kept, x.shape), scaled, 0, scaled.dtype), kept]
