"""The other ways to run a workload. Each gives a call with its arguments bound, or raises `Unavailable`."""

import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from workloads import Workload

import shapescript

Call = Callable[[], object]


class Unavailable(Exception):
    """A rival is not installed, or cannot express a workload."""


def _need(*packages: str) -> None:
    if not all(map(importlib.util.find_spec, packages)):
        raise Unavailable("the `bench` extra is not installed")


def _arrays(arguments: list[torch.Tensor]) -> list[np.ndarray]:
    if any(x.dtype == torch.bfloat16 for x in arguments):
        raise Unavailable("it is fed through NumPy, which has no bf16")
    return [x.numpy() for x in arguments]


def _onnx_runtime(workload: Workload, arguments: list[torch.Tensor]) -> Call:
    _need("onnxruntime", "onnxscript")
    import onnxruntime

    class Model(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return workload.eager(*inputs)

    arrays, options = _arrays(arguments), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        model = torch.onnx.export(Model().eval(), tuple(x.clone() for x in arguments), verbose=False).model_proto
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception as error:  # Neither the exporter's nor the runtime's errors share a base.
        raise Unavailable(f"it does not export: {type(error).__name__}") from None
    feed = {given.name: x for given, x in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)[0]


def _jax(workload: Workload, arguments: list[torch.Tensor]) -> Call:
    _need("jax")
    import jax
    from jax_twins import TWINS

    arrays = [jax.numpy.asarray(x) for x in _arrays(arguments)]
    if (twin := TWINS.get(workload.function)) is None:
        raise Unavailable("XLA has no data-dependent sizes")
    compiled = jax.jit(twin)
    return lambda: compiled(*arrays).block_until_ready()


def _torch_compile(workload: Workload, arguments: list[torch.Tensor]) -> Call:
    torch.compiler.reset()
    return partial(torch.compile(workload.eager, dynamic=False), *arguments)


RIVALS: dict[str, Callable[[Workload, list[torch.Tensor]], Call]] = {
    "ShapeScript": lambda w, arguments: partial(getattr(shapescript.load(w.source), w.function), *arguments),
    "eager": lambda w, arguments: partial(w.eager, *arguments),
    "torch.compile": _torch_compile,
    "JAX": _jax,
    "ONNX Runtime": _onnx_runtime,
}
