"""The backend of `torch.compile`, which PyTorch finds through the entry point `shapescript`.

AOTAutograd makes the graph functional and derives its backward graph. Each of the two then becomes ShapeScript.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapescript.importer import decompositions, freezing, recurrent, segments
from shapescript.importer.errors import FallbackWarning, UnsupportedError

_DEFAULTS = {"strict": False, "freeze": False, "backend": "native"}


def _partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """The rule for a max pool's gradient finds the maxima again, so forward need not find and keep their places."""
    for node in joint.graph.nodes:
        if (
            "max_pool" in str(node.target)
            and str(node.target).endswith("_backward.default")
            and "fractional" not in str(node.target)
        ):
            node.args = (*node.args[:-1], node.args[0])
    joint.graph.eliminate_dead_code()
    joint.recompile()
    return min_cut_rematerialization_partition(joint, inputs, **options)


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` chooses among the strategies of PyTorch's own compiler, so it means nothing here."""
    settings = _DEFAULTS | dict(options or {})
    if unknown := settings.keys() - _DEFAULTS.keys():
        raise ValueError(
            f"the backend `shapescript` has no option {min(unknown)!r}; it has {', '.join(map(repr, _DEFAULTS))}"
        )
    reported: set[str] = set()

    def report(problems: Sequence[str]) -> None:
        if problems and settings["strict"]:
            raise UnsupportedError(problems)
        for problem in problems:
            if problem not in reported:
                reported.add(problem)
                warnings.warn(f"ShapeScript leaves this to PyTorch: {problem}", FallbackWarning, stacklevel=1)

    def compile_aten(module: fx.GraphModule, _: Sequence[Any], freezes: bool = False) -> Any:
        frozen = freezing.weights_of(module.graph) if freezes else ()
        return make_boxed_func(segments.rewrite(module, str(settings["backend"]), report, frozen).forward)

    recurrent.keep_loops(graph, str(settings["backend"]))
    compiler = aot_autograd(
        fw_compiler=compile_aten,
        inference_compiler=functools.partial(compile_aten, freezes=bool(settings["freeze"])),
        decompositions=decompositions.table(),
        partition_fn=_partition,
    )
    # On a GPU, PyTorch would pick one of several attention kernels of its own, each with operators of its own.
    is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)
    with sdpa_kernel(SDPBackend.MATH) if is_on_gpu else contextlib.nullcontext():
        return compiler(graph, inputs)
