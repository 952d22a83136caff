"""Products, norms and attention. These are kept whole, in the forms that the compiler fuses best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ONE, ZERO, Size
from shapescript.dialect.types import DType
from shapescript.importer import layouts, spelling
from shapescript.importer.arithmetic import Operand, along, apply, apply_in, arange, cast, reduce, spell, where
from shapescript.importer.rules.registry import Step, rule
from shapescript.importer.terms import Term, is_one, same_shape


def product(a: Term, b: Term, sides: str = "ik kj ij") -> Term:
    """Contracts the last axes, which `sides` labels for both operands and the result. Those before them broadcast."""
    left, right, result = sides.split(" ")
    batches = [list(range(len(side) - x.rank, 0)) for x, side in ((a, left), (b, right))]
    return layouts.einsum(a, [*batches[0], *left], b, [*batches[1], *right], [*max(batches, key=len), *result])


@rule("mm bmm matmul mv dot")
def matmul(step: Step, a: Term, b: Term, *_: Any) -> Term:
    if a.shape[-1] == ZERO:
        return step.zeros()
    a, b = cast(a, step.dtype), cast(b, step.dtype)
    if b.rank == 2 and not b.layout and same_shape(a.shape[-1:], b.shape[:1]):
        return step.body.let(f"{a} @ {b}")
    rows, columns = "i" * (a.rank > 1), "j" * (b.rank > 1)
    return product(a, b, f"{rows}k k{columns} {rows}{columns}")


@rule("addmm baddbmm addmv")
def addmm(step: Step, bias: Term, a: Term, b: Term, beta: Operand, alpha: Operand) -> Term:
    result = matmul(step, a, b)
    result = result if alpha == 1 else apply_in(step.body, step.dtype, "{} * {}", result, alpha)
    if beta == 0:  # Even a NaN in the bias is then ignored.
        return result
    return apply_in(step.body, step.dtype, "{} + {}" if beta == 1 else "{} + {} * {}", result, bias, beta)


@rule("linear")
def linear(step: Step, x: Term, weight: Term, bias: Term | None) -> Term:
    result = product(x, weight, "k jk j" if weight.rank == 2 else "k k ")
    return result if bias is None else apply("{} + {}", result, bias)


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    x = x if weight is None else apply("{} * {}", x, cast(weight, x.dtype))
    return x if bias is None else apply("{} + {}", x, cast(bias, x.dtype))


def _normalised(name: str, x: Term, count: int, eps: Operand) -> Term:
    options = "" if eps == 1e-5 else f", eps={spell(eps)}"
    return along(name, cast(x, x.dtype.working), range(x.rank - count, x.rank), options=options)


@rule("layer_norm")
def layer_norm(
    step: Step, x: Term, shape: Sequence[Any], weight: Term | None, bias: Term | None, eps: float, *_: Any
) -> Term:
    return _affine(_normalised("layer_norm", x, len(shape), eps), weight, bias)


@rule("native_layer_norm")
def native_layer_norm(
    step: Step, x: Term, shape: Sequence[Any], weight: Term | None, bias: Term | None, eps: float
) -> list[Term]:
    if not step.needs(1) and not step.needs(2):
        return [layer_norm(step, x, shape, weight, bias, eps)]
    x, over = cast(x, x.dtype.working), range(x.rank - len(shape), x.rank)
    mean = reduce("mean", x, over, keeps=True)
    centred = apply("{} - {}", x, mean)
    scale = apply("rsqrt({} + {})", reduce("mean", apply("square({})", centred), over, keeps=True), eps)
    return [_affine(apply("{} * {}", centred, scale), weight, bias), mean, scale]


@rule("rms_norm")
def rms_norm(step: Step, x: Term, shape: Sequence[Any], weight: Term | None, eps: float | None) -> Term:
    eps = torch.finfo(spelling.TORCH_DTYPES[x.dtype.working]).eps if eps is None else eps
    return _affine(_normalised("rms_norm", x, len(shape), eps), weight, None)


@rule("_native_batch_norm_legit_no_training")
def batch_norm(
    step: Step, x: Term, weight: Term | None, bias: Term | None, mean: Term, variance: Term, _: float, eps: float
) -> list[Term | None]:
    def channels(values: Term) -> Term:
        return layouts.unsqueeze(cast(values, x.dtype.working), *range(1, x.rank - 1))

    scale = _affine(apply("rsqrt({} + {})", cast(variance, x.dtype.working), eps), weight, None)
    result = apply("({} - {}) * {}", cast(x, x.dtype.working), channels(mean), channels(scale))
    empty = [step.zeros(i) if step.needs(i) else None for i in (1, 2)]
    return [_affine(result, None, None if bias is None else channels(bias)), *empty]


def _shared_heads(x: Term, queries: Term) -> Term:
    """Keys or values, with each head repeated for its group of the queries' heads."""
    if x.rank < 3 or queries.rank < 3 or is_one(x.shape[-3]) or is_one(queries.shape[-3]):
        return x
    *batch, heads, length, width = x.shape
    if is_one(group := sizes.divide_exactly(queries.shape[-3], heads) or ONE):
        return x
    repeated = layouts.expand(layouts.unsqueeze(x, x.rank - 2), [*batch, heads, group.concrete(), length, width])
    return layouts.reshape(repeated, [*batch, queries.shape[-3], length, width])


def _scale(q: Term, scale: Operand | None) -> Operand:
    if scale is not None:
        return scale
    width = q.shape[-1]
    return 1 / math.sqrt(width.constant) if width.constant else q.body.let(f"1 / sqrt({spelling.size(width)})")


def _scores(q: Term, k: Term, mask: Term | None, is_causal: bool, scale: Operand | None) -> Term:
    scores = apply("{} * {}", cast(product(q, k, "ik jk ij"), q.dtype.working), _scale(q, scale))
    scores.role = "scores"
    if is_causal:
        rows, columns = scores.shape[-2:]
        if sizes.equal(rows, columns):
            seen = q.body.let(f"causal[{spelling.factor(rows)} {spelling.factor(columns)}]")
        else:  # PyTorch lines the first query up with the first key, and `causal` the last with the last.
            seen = apply("{} >= {}", arange(q.body, rows, 0, 2), arange(q.body, columns, 1, 2))
        scores = where(seen, scores, -math.inf, scores.dtype)
    if mask is None or mask.constant == (mask.dtype is DType.BOOL):
        return scores
    if mask.dtype is DType.BOOL:  # With -inf, a row that is all hidden would have NaN for its gradient.
        return where(mask, scores, -1e30, scores.dtype)
    return apply("{} + {}", scores, cast(mask, scores.dtype))


def _attend(scores: Term, v: Term, mask: Term | None, dropout: float) -> Term:
    weights = cast(along("softmax", scores, [scores.rank - 1]), v.dtype)
    weights.role = "weights"
    result = product(apply("dropout({}, {})", weights, dropout) if dropout else weights, v)
    if mask is None or mask.constant == (mask.dtype is DType.BOOL):
        return result
    # A query that sees no key gives zeros.
    seen = mask if mask.dtype is DType.BOOL else apply("{} != -inf", mask)
    seen = reduce("any", seen, [mask.rank - 1], keeps=True) if mask.rank else seen
    result = where(seen, result, 0, result.dtype)
    result.role = "mixed"
    return result


@rule("scaled_dot_product_attention")
def attention(
    step: Step,
    q: Term,
    k: Term,
    v: Term,
    mask: Term | None,
    dropout: float,
    is_causal: bool,
    scale: Operand | None,
    _: bool,
) -> Term:
    scores = _scores(q, _shared_heads(k, q), mask, is_causal, scale)
    return _attend(scores, _shared_heads(v, q), mask, dropout)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    step: Step, q: Term, k: Term, v: Term, dropout: float, is_causal: bool, mask: Term | None, scale: Operand | None
) -> list[Term]:
    scores = _scores(q, _shared_heads(k, q), mask, is_causal, scale)
    totals = apply("where({0} == -inf, 0, {0})", reduce("logsumexp", scores, [scores.rank - 1]))
    return [_attend(scores, _shared_heads(v, q), mask, dropout), totals]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    step: Step,
    gradient: Term,
    q: Term,
    k: Term,
    v: Term,
    result: Term,
    totals: Term,
    _: float,
    is_causal: bool,
    mask: Term | None,
    scale: Operand | None,
) -> list[Term]:
    """Computes the weights again, from the logarithm of each row's total."""

    def summed(x: Term, shape: Sequence[Size]) -> Term:
        """Adds up the gradients of the heads that share keys and values."""
        if same_shape(x.shape, shape):
            return x
        group = sizes.divide_exactly(x.shape[1], shape[1]) or ONE
        return reduce("sum", layouts.reshape(x, [*shape[:2], group, *shape[2:]]), [2])

    keys, values, wide = _shared_heads(k, q), _shared_heads(v, q), q.dtype.working
    weights = apply("exp({} - {})", _scores(q, keys, mask, is_causal, scale), layouts.unsqueeze(totals, 3))
    rows = reduce("sum", apply_in(step.body, wide, "{} * {}", gradient, result), [3], keeps=True)
    change = apply_in(step.body, wide, "{} - {}", product(gradient, values, "ik jk ij"), rows)
    change = cast(apply("{} * {} * {}", weights, change, _scale(q, scale)), q.dtype)
    dk, dv = product(change, q, "ki kj ij"), product(cast(weights, q.dtype), gradient, "ki kj ij")
    return [product(change, keys), summed(dk, k.shape), summed(dv, v.shape)]
