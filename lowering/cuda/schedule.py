"""Attaches to each kernel the plans by which a GPU tiles it, and reads them back for the code generator.

`plans.py` chooses the plans. The host launches the first one whose assumptions hold, and the last assumes nothing.
The kernel's run-time sizes become its operands, which the schedule calls `s0`, `s1` and so on.

    "kernel.fused"(%empty) ({ ... })
    =>
    "kernel.fused"(%n, %d, %empty) ({ ... }) {schedule = {grid = [[0]], plans = [
      {name = "rows, tiles of 32, widths up to 64", blocks = [32], widths = {s1 = 64}, assumes = {multiples = {s1 = 4}}, ...},
      {name = "rows, tiles of 4, general", blocks = [4], ...}]}}

| Key | Meaning |
|---|---|
| `grid` | The shared axes that each dimension of the grid takes as one |
| `candidates` | Named lists of plans. The one that the tuner picks goes before `plans`. |
| `name` | A description for the reader, which `shapescript launches` also prints |
| `blocks`, `columns` | The block along each dimension of the grid, and along the results' own loops if programs share those |
| `room` | What one block may hold, as `blocks.Room` describes |
| `widths` | Bounds that the host checks on run-time widths, so that whole rows can stay in registers |
| `precision`, `warps`, `stages`, `resident` | The settings of `configs.Config` with these names |
| `assumes` | Bounds and divisors of sizes, and the fewest and the most tiles, as percentages of the multiprocessors. Offsets must fit in 32 bits, and all of `Steps.buffers` but the `unaligned` ones must start on a vector. |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.attributes import Data, to_attribute
from shapescript.dialect.sizes import Size, Symbol
from shapescript.lowering.cuda.alignment import Alignment
from shapescript.lowering.cuda.blocks import Blocks, Room
from shapescript.lowering.cuda.configs import Config, Precision
from shapescript.lowering.cuda.plans import Plan, Planner
from shapescript.lowering.cuda.softmax import find_softmax_sums
from shapescript.lowering.cuda.steps import Steps
from shapescript.lowering.kernel import ops
from shapescript.lowering.kernel.reading import Kernel, read_kernel


class CudaSchedule(NamedTuple):
    plans: list[Plan]
    candidates: dict[str, list[Plan]]


def schedule_for_cuda(module: ir.Module, is_tunable: bool = False) -> None:
    """A kernel that already has a schedule keeps it."""
    for op in ops.kernels_in(module):
        if ops.SCHEDULE not in op.attributes:
            planner = Planner(kernel := read_kernel(op))
            schedule: dict[str, Data] = {"grid": planner.grid.axes, "plans": list(map(_written, planner.plans()))}
            if is_tunable and (found := planner.candidates()):
                schedule["candidates"] = [{"name": x, "plans": list(map(_written, found[x]))} for x in found]
            op.attributes[ops.SCHEDULE] = to_attribute(schedule)
            ops.with_sizes(op, list(kernel.shapes.values.values()))


def _written_bounds(bounds: Mapping[Size, int]) -> dict[str, Data]:
    """Leaves out the bounds on known sizes. The planner has already dropped the plans that break one."""
    return {str(size): bound for size, bound in bounds.items() if size.literal is None}


def _read_bounds(bounds: Mapping[str, int]) -> dict[Size, int]:
    return {sizes.parse(size): bound for size, bound in bounds.items()}


def _without_blanks(fields: Mapping[str, Data]) -> dict[str, Data]:
    return {name: value for name, value in fields.items() if value}


def _written(plan: Plan) -> dict[str, Data]:
    blocks, room, config = plan.blocks, plan.blocks.room, plan.config
    fields: dict[str, Data] = {
        "name": plan.description,
        "blocks": [dim.block for dim in blocks.grid],
        "room": {"elements": room.elements, "held": room.held, "streamed": room.streamed, "depth": room.depth},
        "precision": config.precision.value,
        "warps": plan.warps,
        "stages": config.stages,
    }
    rare = {"columns": blocks.column_block, "matrix_vector": config.is_vector, "resident": config.resident}
    fields |= _without_blanks({"widths": _written_bounds(room.bounds), **rare})
    if alignment := plan.alignment:
        at_most = {size: most for size, most in plan.at_most.items() if room.bounds.get(size) != most}
        assumptions: dict[str, Data] = {
            "at_most": _written_bounds(at_most),
            "at_least": _written_bounds(plan.at_least),
            "fill": round(plan.fill * 100),
            "most_fill": round(plan.most_fill * 100),
            "multiples": {symbol.name: multiple for symbol, multiple in alignment.multiples.items()},
            "unaligned": [i for i, buffer in enumerate(blocks.steps.buffers) if buffer in alignment.loose],
        }
        fields["assumes"] = _without_blanks(assumptions)
    return fields


def read_schedule(kernel: Kernel) -> CudaSchedule:
    schedule, steps = kernel.schedule, Steps(kernel)
    softmaxes = find_softmax_sums(steps)

    def read_plan(fields: Mapping[str, Any]) -> Plan:
        room = Room(**fields["room"], bounds=_read_bounds(fields.get("widths", {})))
        grid: Sequence[tuple[Sequence[int], int]] = list(zip(schedule["grid"], fields["blocks"], strict=True))
        blocks = Blocks(steps, softmaxes, grid, room, fields.get("columns", 0))
        config = Config(
            room,
            precision=Precision(fields["precision"]),
            warps=fields["warps"],
            stages=fields["stages"],
            is_vector=fields.get("matrix_vector", False),
            resident=fields.get("resident", 0),
        )
        if (assumes := fields.get("assumes")) is None:
            return Plan(blocks, config, None)
        multiples = {Symbol(name): multiple for name, multiple in assumes.get("multiples", {}).items()}
        alignment = Alignment(multiples, frozenset(steps.buffers[i] for i in assumes.get("unaligned", ())))
        at_most, at_least = (_read_bounds(assumes.get(name, {})) for name in ("at_most", "at_least"))
        fill, most_fill = (assumes.get(name, 0) / 100 for name in ("fill", "most_fill"))
        return Plan(blocks, config, alignment, {**room.bounds, **at_most}, at_least, fill, most_fill)

    candidates = {x["name"]: list(map(read_plan, x["plans"])) for x in schedule.get("candidates", ())}
    return CudaSchedule(list(map(read_plan, schedule["plans"])), candidates)
