"""Removes what nothing needs, the values that loops and branches give included.

Liveness spreads backwards from the results and from the ops with effects. A loop then stops carrying what is not live:

    %1, %2 = scf.for t < <n> (%a = %x, %b = %x) { ... }    =>    %1 = scf.for t < <n> (%a = %x) { ... }
    return %1                                                    return %1
"""

from __future__ import annotations

from torch_mlir import ir

from shapescript.dialect import mlir

_BOUNDS = 3  # the operands of an `scf.for` before those that it carries


def _sources(value: ir.Value) -> list[ir.Value]:
    op = mlir.defining_op(value)
    if op is None:
        loop, i = mlir.owner(value), ir.BlockArgument(value).arg_number - 1
        if loop.operation.name != "scf.for" or i < 0:
            return []
        return [mlir.initial(loop)[i], mlir.terminator(mlir.body(loop)).operands[i], *_control(loop)]
    if op.name == "scf.for":
        return [mlir.carried(op)[ir.OpResult(value).result_number]]
    if op.name == "scf.if":
        return [
            *_control(op),
            *(mlir.terminator(block).operands[ir.OpResult(value).result_number] for block in mlir.blocks(op)),
        ]
    return list(op.operands)


def _control(op: ir.OpView) -> list[ir.Value]:
    """What an op needs in order to run at all."""
    if op.name != "scf.for":
        return list(op.operands)
    return [*list(op.operands)[:_BOUNDS], *mlir.carried(op)[-1:] * ("breaks" in op.attributes)]


def _matters(op: ir.OpView) -> bool:
    """A symbol keeps no loop alive, though it stays for as long as its block does."""
    return any("effects" in inner.attributes and inner.name != "ss.symbol" for inner in mlir.walk(op))


def _mark(block: ir.Block, live: set[ir.Value], pending: list[ir.Value]) -> None:
    for op in block.operations:
        if op.name in ("ss.symbol", "func.return") or _matters(op):
            pending += _control(op)
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += _sources(value)


def _stays(op: ir.OpView, live: set[ir.Value]) -> bool:
    return op.name == "ss.symbol" or _matters(op) or any(result in live for result in op.results)


def prune(function: ir.OpView) -> None:
    live, count = set[ir.Value](), -1
    while count < len(live):
        count, blocks = len(live), [mlir.body(function)]
        while blocks:
            _mark(block := blocks.pop(), live, [])
            blocks += [inner for op in block.operations if _stays(op, live) for inner in mlir.blocks(op)]
    _erase(mlir.body(function), live)


def _erase(block: ir.Block, live: set[ir.Value]) -> None:
    for op in reversed(list(block.operations)[:-1]):
        if not _stays(op, live):
            op.erase()
        elif mlir.blocks(op):
            _narrow(op, live)


def _narrow(op: ir.OpView, live: set[ir.Value]) -> None:
    is_loop = op.name == "scf.for"
    kept = [i for i, value in enumerate(mlir.carried(op) if is_loop else op.results) if value in live]
    for block in mlir.blocks(op):
        last = mlir.terminator(block)
        with ir.InsertionPoint(last), last.location:
            mlir.create("scf.yield", [], [last.operands[i] for i in kept])
        last.erase()
        _erase(block, live)
    if is_loop:
        for i in (i for i in reversed(range(len(op.results))) if i not in kept):
            mlir.body(op).erase_argument(i + 1)
    operands = [*list(op.operands)[:_BOUNDS], *(mlir.initial(op)[i] for i in kept if is_loop)]
    attributes = {name: op.attributes[name] for name in op.attributes}
    with ir.InsertionPoint(op), op.location:
        new = mlir.create(op.name, [op.results[i].type for i in kept], operands, len(op.regions), **attributes)
    for block, region in zip(mlir.blocks(op), new.regions, strict=True):
        block.append_to(region)
    for i, result in zip(kept, new.results, strict=True):
        op.results[i].replace_all_uses_with(result)
    op.erase()
