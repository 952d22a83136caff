"""StableHLO cannot raise an error, so a function keeps the number of the first check that fails, and goes on."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shapescript.dialect.ops import MAX_OPERANDS
from shapescript.dialect.sizes import Size
from shapescript.dialect.types import DType
from shapescript.lowering.stablehlo.builder import HloBuilder, HloValue

DETAILS = MAX_OPERANDS  # No message shows more values than an `ss.claim` can have.


class Doomed(Exception):
    """A check is sure to fail, so what follows it in its block is not lowered. Its sizes may make no sense."""


class KnownFailure(NamedTuple):
    """A check that every call reaches and fails, with the values for its message."""

    number: int
    values: list[int]
    is_first: bool  # whether no check before it can fail


class Status:
    """The state of the checks at the place that is being lowered.

    `state` holds the number of the check that has failed, which is 0 for none and otherwise counts through `sites` from
    1. If `has_details`, it also holds the values for the message, with each float as its bits.
    """

    def __init__(self, h: HloBuilder, sites: list[dict[str, Any]], has_details: bool) -> None:
        self.h, self.sites, self.can_fail = h, sites, False
        self.state = [h.constant(0, DType.I32), *([h.zeros(DType.I64, [Size.of(DETAILS)])] if has_details else [])]
        self.failure: KnownFailure | None = None

    def claim(self, condition: HloValue, values: Sequence[HloValue], site: str) -> None:
        """`site` is the check's description, in JSON."""
        if condition.known:
            return
        if (described := json.loads(site)) not in self.sites:
            self.sites.append(described)
        h, number, is_first = self.h, self.sites.index(described) + 1, not self.can_fail
        keeps = condition | self.state[0].differs(0)
        new = [h.constant(number, DType.I32)]
        if self.state[1:]:
            bits = [x.to(DType.F64).bitcast(DType.I64) if x.dtype.is_float else x.to(DType.I64) for x in values]
            rest = h.zeros(DType.I64, [Size.of(DETAILS - len(bits))])
            new.append(h.concatenate([h.stack(bits), rest], 0) if bits else rest)
        self.state, self.can_fail = [h.select(keeps, *pair) for pair in zip(self.state, new, strict=True)], True
        if condition.known is not None:
            known = [x.known for x in values]
            self.failure = KnownFailure(number, known, is_first) if all(isinstance(x, int) for x in known) else None
            raise Doomed
