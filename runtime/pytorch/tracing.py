"""Says whether PyTorch must see a call. Every call asks, so the names are looked up once."""

from __future__ import annotations

from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_anomaly_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch


def is_watched(or_debugged: bool = True) -> object:
    """It is true under a tracer, a dispatch mode or a `torch.func` transform, and where tensors may have tangents.

    With `or_debugged`, it is also true under `torch.autograd.detect_anomaly`, where a call runs other code.
    """
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        # The modes of `torch.export` are on another stack, and the flag alone may be another thread's.
        or (_python_dispatch._is_in_torch_dispatch_mode and _len_torch_function_stack())
        or (or_debugged and is_anomaly_enabled())
    )
