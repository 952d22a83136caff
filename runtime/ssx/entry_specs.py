"""What the manifest says about one entry's code, read from its JSON: its checks, its externs and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from shapescript.runtime.abi import as_float
from shapescript.runtime.errors import CHECK_ERRORS, Json, raise_at
from shapescript.runtime.ssx.specs import FunctionSpec, Spec, TensorSpec, leaves_of, read_function, read_spec


def _show_range(low: float, high: float, bounds: Sequence[float]) -> str:
    if math.isnan(low) or math.isnan(high):
        return "NaN"
    shown = [str(low), str(high)]
    if isinstance(low, float):
        # Six digits, unless that would make a value look like the bound that it has crossed.
        shown = [
            repr(x) if any(f"{x:g}" == f"{b:g}" and x != b for b in bounds) else f"{x + 0.0:g}" for x in (low, high)
        ]
    return f"values in [{shown[0]}, {shown[1]}]"


class SiteSpec(NamedTuple):
    """A check in a function's body, and the error that it raises when it fails."""

    error: str  # the name of the exception's class
    where: str
    message: str  # It has `{0}` and so on for the values that the check passes, and may have `{found}`.
    found: str | None  # For a check on a tensor's values, the dtype in which compiled code reports their range.
    bounds: Sequence[float]  # the ends of the range that is allowed

    @staticmethod
    def read(site: Json) -> SiteSpec:
        return SiteSpec(site["error"], site["where"], site["message"], site.get("found"), site.get("bounds", ()))

    def fail(self, values: Sequence[int], found: tuple[float, float] | None = None) -> NoReturn:
        """`found` is the least and the greatest of the values that the check saw."""
        text = _show_range(*found, self.bounds) if found else ""
        raise_at(CHECK_ERRORS[self.error], self.where, self.message.format(*values, found=text))

    def fail_with_bits(self, values: Sequence[int]) -> NoReturn:
        """Takes the values as compiled code passes them, with the bits of the range that it found in front."""
        if self.found is None:
            self.fail(values)
        convert = as_float if self.found == "f64" else int
        self.fail(values[2:], (convert(values[0]), convert(values[1])))


class ExternSpec(NamedTuple):
    """A Python function that a program calls."""

    function: FunctionSpec
    path: str  # its dotted name
    fresh: Sequence[str]  # the sizes that only its result reveals

    @staticmethod
    def read(described: Json) -> ExternSpec:
        return ExternSpec(read_function(described), described["extern"], described["fresh"])


class TapeRequest(NamedTuple):
    """What an entry for training wants done with a call of an extern. The numbers count the extern's leaves."""

    role: str  # "record" the call, "recall" its results, or "differentiate" it
    site: int  # A call is known by this and by the counters of the loops around it.
    depth: int  # the number of those counters, which are passed first
    wanted: Sequence[int] = ()  # the arguments that may need gradients
    surely_wanted: Sequence[int] = ()  # those that need them even if no earlier extern has parameters of its own
    given: Sequence[int] = ()  # the results whose gradients are passed


class PassedValue(NamedTuple):
    """A value that compiled code passes to an extern. A tensor comes as its address, and then its sizes."""

    kind: str
    dtype: str = ""
    rank: int = 0


class ExternCall(NamedTuple):
    """One place at which compiled code calls an extern."""

    extern: ExternSpec
    passed: Sequence[PassedValue]
    request: TapeRequest | None

    @staticmethod
    def read(described: Json) -> ExternCall:
        if "tape" in described:
            types = [p["type"] for p in described["parameters"]]
            passed = [PassedValue(t["kind"], t.get("dtype", ""), len(t.get("axes", ()))) for t in types]
            return ExternCall(ExternSpec.read(described["callee"]), passed, TapeRequest(**described["tape"]))
        extern = ExternSpec.read(described)
        passed = [
            PassedValue("tensor", leaf.dtype, len(leaf.axes))
            if isinstance(leaf, TensorSpec)
            else PassedValue(leaf.kind)
            for p in extern.function.parameters
            for leaf in leaves_of(p.spec)
        ]
        return ExternCall(extern, passed, None)


class BackwardSpec(NamedTuple):
    """What a backward entry takes after the function's own arguments, and what it gives."""

    arguments: Sequence[Spec]  # the forward entry's residuals, and then the gradients of the results in `given`
    generics: Sequence[str]
    given: Sequence[int]
    leaves: Sequence[int]  # the leaves of the parameters whose gradients it gives

    @staticmethod
    def read(described: Json) -> BackwardSpec:
        specs = map(read_spec, described["arguments"])
        # These arguments are passed as compiled code sees them, with one axis in the place of `...`.
        arguments = [replace(spec, block_axis=None) if isinstance(spec, TensorSpec) else spec for spec in specs]
        return BackwardSpec(arguments, described["generics"], described["given"], described["leaves"])
