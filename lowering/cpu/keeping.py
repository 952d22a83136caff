"""Computes each constant once, and leaves it with the runtime for later calls.

The runtime knows a constant by a key: a digest of its computation, the addresses of the frozen arguments that it comes
from, and every size in it. So functions that do the same to the same weights share one copy.

    %scale = linalg.generic ins(%frozen) { rsqrt }    =>    %found = call @ss.recall(%digest, 1, %frozen, %n)
                                                            %address = scf.if %found == 0 {
                                                              %new = linalg.generic ins(%frozen) { rsqrt }
                                                              yield call @ss.keep(%new, %digest, 1, %frozen, %n)
                                                            } else { yield %found }
                                                            %scale = call @ss.kept(%n, %address)
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from torch_mlir import ir

from shapescript.dialect import mlir, scalars
from shapescript.dialect.sizes import Size
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.constants import Constants
from shapescript.lowering.linalg.generics import Generic
from shapescript.lowering.linalg.shapes import VIEWS, Shapes, is_tensor


def keep_constants(module: ir.Module) -> None:
    for function in mlir.functions(module):
        constants = Constants(function, Shapes())
        for value in reversed(constants.sources):  # What only other constants read is unused by its turn.
            op = mlir.owner(value)
            if op.name == "linalg.generic" and mlir.is_used(value) and constants.is_worth_keeping(value):
                with ir.InsertionPoint(op), op.location:
                    value.replace_all_uses_with(_kept(constants, value))
            if not mlir.is_used(value) and intrinsics.FROZEN not in op.attributes:
                op.erase()
    mlir.clean(module)


def _kept(constants: Constants, value: ir.Value) -> ir.Value:
    shapes, index = constants.shapes, ir.IndexType.get()
    key = _Key(shapes, value).emit()
    found = intrinsics.call("recall", key, [index]).result
    branch = mlir.new_if(scalars.compare("eq", found, 0), [index])
    with ir.InsertionPoint(mlir.body(branch)):
        mlir.yield_([intrinsics.call("keep", [_made_again(constants, value, {}), *key], [index]).result])
    with ir.InsertionPoint(mlir.body(branch, 1)):
        mlir.yield_([found])
    return intrinsics.call_for_tensor("kept", [branch.result], shapes, shapes.of(value), value.type.element_type)


def _made_again(constants: Constants, value: ir.Value, made: dict[ir.Value, ir.Value]) -> ir.Value:
    if value not in constants.sources or intrinsics.FROZEN in (op := mlir.owner(value)).attributes:
        return value
    if value not in made:
        operands = [[_made_again(constants, x, made) for x in inner.operands] for inner in mlir.walk(op)]
        copy = op.operation.clone()
        for old, new, own in zip(mlir.walk(op), mlir.walk(copy), operands, strict=True):
            for i in (i for i, x in enumerate(old.operands) if x != own[i]):
                new.operands[i] = own[i]
        made[value] = copy.result
    return made[value]


class _Key:
    """Describes how a constant is computed. The text has a `?` for each size, whether or not that is known."""

    def __init__(self, shapes: Shapes, value: ir.Value) -> None:
        self.shapes, self.lines, self.names = shapes, list[str](), dict[ir.Value, int]()
        self.arguments: list[ir.Value] = []
        self.sizes: list[Size] = []
        self.name(value)

    def emit(self) -> list[ir.Value]:
        digest = int.from_bytes(hashlib.sha256("\n".join(self.lines).encode()).digest()[:8], signed=True)
        head = [mlir.constant(number, ir.IndexType.get()) for number in (digest, len(self.arguments))]
        return [*head, *self.arguments, *map(self.shapes.emit, self.sizes)]

    def holes(self, given: Iterable[Size]) -> str:
        self.sizes += (own := list(given))
        return "?" * len(own)

    def add(self, value: ir.Value, *parts: object) -> None:
        self.names[value] = len(self.lines)
        self.lines.append(" ".join(map(str, (value.type.element_type if is_tensor(value) else value.type, *parts))))

    def add_scalar_op(self, op: ir.OpView) -> None:
        operands = list(map(self.name, op.operands))
        self.lines.append(f"{op.name} {operands} {[(name, str(op.attributes[name])) for name in op.attributes]}")
        for result in op.results:
            self.add(result)

    def name(self, value: ir.Value) -> int:
        if value in self.names:
            return self.names[value]
        if isinstance(value.type, ir.IndexType):
            self.add(value, self.holes([self.shapes.read(value)]))
        elif not is_tensor(value):
            self.add_scalar_op(mlir.owner(value))
        elif (op := mlir.owner(value)).name in VIEWS:
            layout = self.shapes.layout(value)
            self.add(value, "view", self.name(layout.root), self.holes([layout.offset, *layout.shape, *layout.strides]))
        elif op.name == "linalg.generic":
            generic = Generic(op, self.shapes)
            for element, (source, loops) in zip(generic.arguments, generic.inputs, strict=True):
                self.add(element, "element", self.name(source), loops)
            for inner in generic.nested:
                self.add_scalar_op(inner)
            self.add(value, self.name(generic.value), generic.combiner, generic.rank, self.holes(generic.extents))
        else:
            self.arguments.append(value)
            self.add(value, "argument", self.holes(self.shapes.of(value)))
        return self.names[value]
