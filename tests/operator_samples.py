"""Runs PyTorch's own samples of each operator through `torch.compile`, and compares values and gradients with eager.

As a program, it runs every operator, and writes the table in the docs.
"""

import argparse
import functools
import json
import random
import re
import textwrap
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from shapescript.importer.backend import compile_graph
from shapescript.importer.errors import FallbackWarning

PASSES, FALLS_BACK, UNTRACEABLE, FAILS = "passes", "falls back", "untraceable", "fails"
# Their results are not determined, so only the shapes and dtypes are compared.
_UNDETERMINED = re.compile(
    r"empty|^rand|dropout|bernoulli|normal$|^normal|uniform|exponential|geometric|cauchy|multinomial|rrelu|resize_"
    r"|fractional|lowrank|multi_head_attention"
)
_ROUNDING = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}


def dtype_for(op, wanted=torch.float32):
    return next((d for d in (wanted, torch.float32, torch.int64, torch.bool) if d in op.supported_dtypes("cpu")), None)


def _is_differentiable(x):
    return isinstance(x, torch.Tensor) and x.requires_grad


def _as_function(op, samples):
    """One function for all the samples, so that they are compiled together. Also gives its tensors."""
    is_size = lambda x: isinstance(x, torch.Size)  # noqa: E731
    leaves, structure = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples], is_size)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = pytree.tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        results = pytree.tree_leaves([op.op(x, *args, **kwargs) for x, args, kwargs in calls])
        return [result for result in results if isinstance(result, torch.Tensor)]

    return function, [leaves[i] for i in places]


def _run(function, tensors):
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    results = function(torch.zeros(1), *tensors)[1:]
    outputs, inputs = list(filter(_is_differentiable, results)), list(filter(_is_differentiable, tensors))
    if not outputs:
        return results, []
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
    return results, torch.autograd.grad(outputs, inputs, given, allow_unused=True, materialize_grads=True)


def _compiled(function, backend, dynamic):
    torch._dynamo.reset()
    opaque = torch.compiler.allow_in_graph(function)  # Some samples' wrappers are Python that only AOTAutograd traces.
    return torch.compile(lambda *tensors: opaque(*tensors), backend=backend, fullgraph=True, dynamic=dynamic)


def _largest(x):
    return x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0


def _compare(name, found, wanted, find_exact):
    """Where floats differ by more than rounding, ours may be at most 4 times as far from `float64`'s as eager's are."""
    for i, (x, y) in enumerate(zip(pytree.tree_leaves(found), pytree.tree_leaves(wanted), strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), f"{x.dtype}{list(x.shape)}, not {y.dtype}{list(y.shape)}"
        if _UNDETERMINED.search(name):
            continue
        if y.dtype not in _ROUNDING or y.layout is not torch.strided:
            torch.testing.assert_close(x, y, equal_nan=True)
            continue
        # A sum that cancels is as inexact as its largest terms, which the largest result stands for.
        error = _ROUNDING[y.dtype] * max(_largest(y), 1)
        if not torch.allclose(x, y, 10 * _ROUNDING[y.dtype], error, equal_nan=True):
            exact = pytree.tree_leaves(find_exact())[i].double()
            error = max(error, 4 * _largest(y - exact))
            torch.testing.assert_close(x.double(), exact, rtol=0, atol=error, equal_nan=True)


def check(name, count=None, dtype=torch.float32, backend="native", dynamic=False, seed=0):
    """Gives the outcome for `count` of an operator's samples, or all of them, and the reason if it does not pass."""
    op = operators()[name]
    dtype = dtype_for(op, dtype)
    torch.manual_seed(seed)
    try:
        has_gradient = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
        samples = [s for s in samples if not s.kwargs.get("dropout_p")]
        samples = random.Random(seed).sample(samples, min(count or len(samples), len(samples)))
        inner, tensors = _as_function(op, samples)
        wanted = _run(function := lambda anchor, *tensors: [anchor.view(1), *inner(*tensors)], tensors)
    except Exception as error:
        return UNTRACEABLE, f"eager: {error}"
    exact = functools.cache(lambda: _run(function, [x.double() if x.is_floating_point() else x for x in tensors]))
    ours = functools.partial(compile_graph, options={"backend": backend})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            _compare(name, _run(_compiled(function, ours, dynamic), tensors), wanted, exact)
        except Exception as error:
            try:
                _compare(name, _run(_compiled(function, "aot_eager", dynamic), tensors), wanted, exact)
            except Exception as own:
                return UNTRACEABLE, str(own)
            return FAILS, f"{type(error).__name__}: {error}"
    left = sorted({str(w.message).partition(": ")[2] for w in caught if w.category is FallbackWarning})
    return (FALLS_BACK, "\n".join(left)) if left else (PASSES, "")


def page(outcomes, count):
    """The page of the docs that lists every outcome."""

    def named(outcome):
        return sorted(name for name, (own, *_) in outcomes.items() if own == outcome)

    def listed(outcome):
        return textwrap.fill(" ".join(f"`{name}`" for name in named(outcome)), 120) or "None."

    def left(name):
        return ", ".join(dict.fromkeys(re.findall(r"^(`[^`]+`)", outcomes[name][1], re.MULTILINE)))

    uncompiled = sum(backend == "torch" for *_, backend in outcomes.values())
    caveat = f"""
For {uncompiled} of these {len(outcomes)} operators, the source was run by the `"torch"` backend, which tests the importer but not the kernels.
"""
    rows = "\n".join(f"| `{name}` | {left(name)} |" for name in named(FALLS_BACK))
    return f"""# PyTorch's operators

`make test-operators` writes this page. This time it ran {f"up to {count}" if count else "all"} of the samples that PyTorch {torch.__version__} has for each of its
operators (`OpInfo`) through [`torch.compile`](importing.md) on a CPU, and compared the values and the gradients with
eager PyTorch's. The samples are in `float32`, or in `int64` where an operator takes no floats. For random and
uninitialised results, only the shapes and dtypes are compared. Floats agree to a relative 1e-4, or to 1e-5 of the largest; failing that, they
are at most 4 times as far from the `float64` result as eager's are.
{caveat * bool(uncompiled)}
| Outcome | Operators |
|---|--:|
| Right, and all in ShapeScript | {len(named(PASSES))} |
| Right, with a part left to PyTorch | {len(named(FALLS_BACK))} |
| Wrong, or an error | {len(named(FAILS))} |
| Not tested, as PyTorch's own `aot_eager` backend fails the same test | {len(named(UNTRACEABLE))} |

## Wrong, or an error

{listed(FAILS)}

## With a part left to PyTorch

The part may be in the backward pass alone, or be needed by only some of the samples.

| Operator | What PyTorch runs |
|---|---|
{rows}

## All in ShapeScript

{listed(PASSES)}

## Not tested

{listed(UNTRACEABLE)}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, every operator")
    parser.add_argument("--samples", type=int, help="for each operator; by default, all")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--backend", default="native")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--log", type=Path, help="keeps each outcome, and skips the operators that it has already")
    parser.add_argument("--table", type=Path, help="the page to write")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    outcomes = {name: rest for name, *rest in map(json.loads, lines)}
    for name in options.names or [name for name, op in operators().items() if dtype_for(op)]:
        if name not in outcomes:
            settings = options.samples, getattr(torch, options.dtype), options.backend, options.dynamic
            outcomes[name] = *check(name, *settings), options.backend
            print(name, *(text[:300] for text in outcomes[name]), flush=True)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps([name, *outcomes[name]]), file=log)
    if options.table:
        options.table.write_text(page(outcomes, options.samples))
    return any(outcome == FAILS for outcome, *_ in outcomes.values())


if __name__ == "__main__":
    raise SystemExit(main())
