"""Prints value checks: lines that any kernel can start with, and the kernel that reports a failed claim.

Each program checks a part of each tensor, whatever its own tile is. Only if that fails does it look further. The first
program whose part fails then goes through the whole tensors in order, so the error is the one that a CPU would give.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from torch_mlir import ir

from shapescript.lowering.cuda.spelling import pointer_type
from shapescript.lowering.host.protocols import RangeCheck
from shapescript.lowering.native.code import Int

PART = 1024  # A program's part of a tensor is a multiple of this many elements.


def _writing(site: str, values: Sequence[str]) -> list[str]:
    """The host reads the record at any time, so its first slot is -1 until the rest is written."""
    return [
        'if tl.atomic_cas(status, owner * 0, owner * 0 - 1, scope="sys") == 0:',
        *(f"    tl.store(status + {slot}, {value})" for slot, value in enumerate(["owner", *values], 1)),
        "    tl.debug_barrier()",
        f'    tl.atomic_xchg(status, {site} + 1, sem="release", scope="sys")',
    ]


def _nested(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def print_report(in_memory: Sequence[bool]) -> tuple[dict[str, str], list[str]]:
    """It takes the check's number, the address of its condition, and each value for its message or its address."""
    values = {f"value{i}": "*i64" if is_address else "i64" for i, is_address in enumerate(in_memory)}
    stored = [f"tl.load({name})" if kind == "*i64" else name for name, kind in values.items()]
    return {"site": "i64", "holds": "*i8", **values}, ["if tl.load(holds) == 0:", *_nested(_writing("site", stored))]


def _has_steps(check: RangeCheck) -> bool:
    return check.steps.known != 1


def check_arguments(checks: Sequence[RangeCheck], share: Int | int = 1) -> list[ir.Value]:
    """For the parameters of `print_checks`. With a `share` of 0, nothing is checked."""
    return [
        x
        for c in checks
        for x in (
            Int(c.site).ir,
            c.address,
            (c.count * share).ir,
            c.low,
            c.high,
            *c.values,
            *[c.steps.max(1).ir] * _has_steps(c),
        )
    ]


def _testing(i: int, check: RangeCheck, start: str, stop: str) -> list[str]:
    """Sets `fails`, and the extremes as the status record holds them."""
    is_float, (above, below) = check.dtype.is_float, check.relations
    wide = "tl.float64" if is_float else "tl.int64"
    working = wide if check.dtype.bytes == 8 else "tl.float32" if is_float else "tl.int32"
    low, high = (f"{name}{i}.to({wide}, bitcast=True)" for name in ("low", "high"))
    return [
        f"least{i}, greatest{i} = _extremes(checked{i}, {start}, {stop}, {working})",
        f"fails = ~((least{i}.to({wide}) {above} {low}) & (greatest{i}.to({wide}) {below} {high}))",
    ]


def _finding_step(group: Mapping[int, RangeCheck]) -> list[str]:
    """Sets `step` to the first at which any of some checks fails, or else to the last. It halves the steps in turn."""
    testing = list[str]()
    for i, check in group.items():
        start, stop = (f"{step} * (count{i} // steps{i})" for step in ("step", "middle"))
        testing += [f"if ~fails & (count{i} > 0):", *_nested(_testing(i, check, start, stop))]
    return [
        f"step, end = steps{min(group)} * 0, tl.where(fails, 0, steps{min(group)})",
        "while end - step > 1:",
        "    middle = (step + end) // 2",
        *_nested(testing),
        "    step, end = tl.where(fails, step, middle), tl.where(fails, middle, end)",
        "    fails = part < 0",
    ]


def print_checks(checks: Sequence[RangeCheck]) -> tuple[dict[str, str], list[str]]:
    """Gives the parameters and the lines."""
    parameters, testing, reporting = dict[str, str](), list[str](), list[str]()
    for i, check in enumerate(checks):
        values = [f"told{i}_{k}" for k in range(len(check.values))]
        parameters |= {f"site{i}": "i64", f"checked{i}": pointer_type(check.dtype)}
        parameters |= dict.fromkeys(
            [f"count{i}", f"low{i}", f"high{i}", *values, *[f"steps{i}"] * _has_steps(check)], "i64"
        )
        testing += [
            f"if ~fails & (part * span{i} < count{i}):",
            *_nested(_testing(i, check, f"part * span{i}", f"tl.minimum(part * span{i} + span{i}, count{i})")),
        ]
        wide = "tl.float64" if check.dtype.is_float else "tl.int64"
        found = [f"{name}{i}.to({wide}).to(tl.int64, bitcast=True)" for name in ("least", "greatest")]
        start, stop = "0", f"count{i}"
        if _has_steps(check):
            start, stop = (f"{step} * (count{i} // steps{i})" for step in ("step", "(step + 1)"))
            if not check.joins:
                joining = itertools.takewhile(lambda other: other.joins, checks[i + 1 :])
                reporting += _finding_step(dict(enumerate([check, *joining], i)))
        reporting += [
            f"if ~fails & (count{i} > 0):",
            *_nested(_testing(i, check, start, stop)),
            "    if fails:",
            *_nested(_nested(_writing(f"site{i}", [*found, *values]))),
        ]
    lines = [
        # These are few enough for a division of 32 bits, which is much the quicker.
        *(
            f"span{i} = ((count{i} // {PART}).to(tl.uint32) // tl.num_programs(0).to(tl.uint32) + 1).to(tl.int64) * {PART}"
            for i in range(len(checks))
        ),
        "part = tl.program_id(0) + 1",
        "is_first_to_fail = part > 0",
        "while is_first_to_fail & (part > 0):",
        "    part -= 1",
        "    fails = part < 0",
        *_nested(testing),
        "    is_first_to_fail = fails == (part == tl.program_id(0))",
        "if is_first_to_fail:",
        "    fails = part < 0",
        *_nested(reporting),
    ]
    return parameters, lines if checks else []
