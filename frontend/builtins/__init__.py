"""The builtins. Each has its type rule, its PyTorch spelling and its expansion into `ss` ops in one place.

The spelling uses PyTorch's own function wherever there is one, which keeps that back end an independent oracle.
"""

from shapescript.frontend.builtins import (
    choosing,
    contractions,
    convolutions,
    elementwise,
    making,
    patterns,
    pooling,
    random,
    reductions,
    resizing,
    scans,
    transcendental,
)
from shapescript.frontend.builtins.registry import BUILTINS, call_builtin, call_operator

__all__ = [
    "BUILTINS",
    "call_builtin",
    "call_operator",
    "choosing",
    "contractions",
    "convolutions",
    "elementwise",
    "making",
    "patterns",
    "pooling",
    "random",
    "reductions",
    "resizing",
    "scans",
    "transcendental",
]
