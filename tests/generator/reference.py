"""Gradients in f64, and how far from those a gradient in a narrower dtype may lie."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

_MARGIN = 8  # Another order of the arithmetic may be this many times as far off as PyTorch's.


class InDoubles(TorchFunctionMode):
    """Runs PyTorch code as if every float were an f64."""

    def __init__(self):
        super().__init__()
        self.wide = {}

    def widen(self, x):
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64:
            return self.wide.setdefault(x, x.double())
        return x

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ != "__get__":
            arguments, keywords = tree_map(self.widen, (arguments, keywords))
        return function(*arguments, **(keywords or {}))


class Rounding(TorchDispatchMode):
    """Disturbs each new float as rounding would. That shows where terms cancel, even if PyTorch's errors do too."""

    def __init__(self, precision):
        super().__init__()
        self.precision, self.generator = precision, torch.Generator().manual_seed(0)

    def disturb(self, x):
        noise = torch.rand(x.shape, generator=self.generator, dtype=torch.float64) - 0.5
        return x * (1 + 2 * self.precision * noise).to(x.dtype) if x.is_floating_point() else x

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        is_new = not function.is_view and not function._schema.is_mutable
        return tree_map_only(torch.Tensor, self.disturb, result) if is_new else result


def largest(x):
    return float(x.abs().max()) if x.numel() else 0.0


def allowed_error(exact, rivals, precision):
    """`rivals` are the same gradient with the errors of rounding."""
    own = max(largest(rival.double() - exact.double()) for rival in rivals)
    return _MARGIN * own + (2 if precision > 1e-4 else 200) * precision * largest(exact)
