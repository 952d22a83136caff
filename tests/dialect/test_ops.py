"""The verifiers reject what the lowering could not trust."""

import pytest
from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.dialect.builder import Builder
from shapescript.dialect.context import session
from shapescript.dialect.sizes import ONE, ZERO
from shapescript.dialect.types import DType, TensorType


def f32(*shape):
    return TensorType.of(DType.F32, shape)


# Each makes one wrong op from x: [n m] and y: [m n].
WRONG = {
    "cannot broadcast": lambda g, x, y, n, m: g.emit("ss.map", x.type, [x, y], function="add"),
    "needs 2 operands": lambda g, x, y, n, m: g.emit("ss.map", x.type, [x], function="add"),
    "is malformed": lambda g, x, y, n, m: g.emit("ss.map", x.type, [x], function="nothing"),
    r"should give \[n, 1\]": lambda g, x, y, n, m: g.emit("ss.reduce", f32(ONE, m), [x], function="add", axes=[1]),
    "pairs an axis of m with one of n": lambda g, x, y, n, m: g.emit(
        "ss.contract", f32(n, m), [x, y], left_labels=[0, 2], right_labels=[1, 2]
    ),
    "must use each factor once": lambda g, x, y, n, m: g.emit(
        "ss.rearrange", f32(n, n), [x, n, m], splits=[1, 1], order=[0, 0], merges=[1, 1]
    ),
    "must keep the dtype and rank": lambda g, x, y, n, m: g.emit("ss.cast", f32(n * m), [x, n * m]),
    "needs a result axis or an index": lambda g, x, y, n, m: g.emit(
        "ss.gather", x.type, [x], follows=[0, -1], padded=False
    ),
    "needs a condition": lambda g, x, y, n, m: g.claim(x, [], {}),
    "needs three axes": lambda g, x, y, n, m: g.emit("ss.scan", x.type, [x], function="add"),
}


def build(make):
    g, module = Builder(), ir.Module.create()

    def body(_, sizes):
        n, m = sizes
        make(g, g.argument(ZERO, f32(n, m)), g.argument(ONE, f32(m, n)), n, m)
        return []

    with ir.InsertionPoint(module.body):
        g.function("f", ["n", "m"], body)
    return module


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_op_is_rejected(message):
    with session(), pytest.raises(ir.MLIRError, match=message):
        build(WRONG[message]).operation.verify()


def test_cleaning_keeps_claims_and_what_they_need():
    def make(g, x, y, n, m):
        x.map("exp")
        g.claim(x.reduce("max", [0, 1]).squeeze([0, 1]) > 0, [], {})

    with session():
        mlir.clean(module := build(make))
        assert "ss.reduce" in str(module) and '"exp"' not in str(module)
