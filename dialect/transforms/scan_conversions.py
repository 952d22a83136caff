"""Lets a scan widen what it reads and narrow what it writes, which saves a GPU a launch for each.

%1 = ss.map convert %x : f32[1 n 1]
%2 = ss.scan add %1 : f32[1 n 1]         =>    %3 = ss.scan add %x {working = "f32"} : bf16[1 n 1]
%3 = ss.map convert %2 : bf16[1 n 1]
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, ops
from shapescript.dialect.types import DType, TensorType


def convert_in_scans(module: ir.Module) -> None:
    for function in mlir.functions(module):
        for scan in [op for op in mlir.walk(function) if op.name == "ss.scan"]:
            working = ops.tensor_type(scan.result).dtype
            _read_narrow(scan, working)
            _write_narrow(scan, working)
            if {ops.tensor_type(value).dtype for value in (scan.operands[0], scan.result)} != {working}:
                scan.attributes["working"] = ir.StringAttr.get(str(working))
        mlir.erase_dead_ops(mlir.body(function))


def _retype(chain: Sequence[ir.OpView], dtype: DType) -> None:
    for op in chain:
        op.result.set_type(ops.to_mlir(TensorType(dtype, ops.tensor_type(op.result).axes)))


def _read_narrow(scan: ir.OpView, working: DType) -> None:
    moves, value = list[ir.OpView](), scan.operands[0]
    while (move := mlir.defined_by(value, "ss.rearrange")) is not None:
        moves.insert(0, move)
        value = move.operands[0]
    if (op := ops.mapped(value, "convert")) is None:
        return
    value = op.operands[0]
    dtype = ops.tensor_type(value).dtype
    if dtype.bytes >= working.bytes or (dtype.is_float and not working.is_float):
        return
    with ir.InsertionPoint(scan):
        for move in moves:  # The old ones may have other readers.
            copy = move.operation.clone().opview
            copy.operands[0], value = value, copy.result
            _retype([copy], dtype)
    scan.operands[0] = value


def _write_narrow(scan: ir.OpView, working: DType) -> None:
    chain = [scan]
    while len(users := mlir.users(chain[-1].result)) == 1 and users[0].name == "ss.rearrange":
        chain += users
    if len(users) == 1 and users[0].name == "ss.map" and mlir.text(users[0], "function") == "convert":
        dtype = ops.tensor_type(users[0].result).dtype
        if dtype is working or dtype.kind is not working.kind or dtype.bytes > working.bytes:
            return
        if dtype.is_float and dtype.working is not working:  # From f64, Triton would round twice.
            return
        _retype(chain, dtype)
        users[0].result.replace_all_uses_with(chain[-1].result)
