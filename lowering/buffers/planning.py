"""Decides which buffer each tensor lives in, and when a buffer is given back.

A block owns the buffers that it makes. An update, a loop or a `yield` takes one over, and so works
in place, if nothing reads it afterwards; otherwise a copy is made first, of the parts that are
still read or else of the whole. A kernel whose output ends up as a result writes straight into
the tensor that Python gets.

    %new = tensor.insert_slice %row into %argument    =>    %copy = "kernel.fused"(%empty) {ss.result0}  // of %argument
    return %new                                             %new = "kernel.fused"(%copy)  // writes %row
                                                            call @ss.release(%row)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from torch_mlir import ir

from shapescript.dialect import mlir, sizes
from shapescript.lowering.buffers.overwriting import parts_outliving, roots_taken, wait_for_readers
from shapescript.lowering.buffers.ownership import OVERWRITES, declare_writes, makes_buffers, roots_read, taken_operands
from shapescript.lowering.kernel.ops import FUSED, kernel_of
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.generics import Generic, make_copy
from shapescript.lowering.linalg.shapes import Shapes, Window, is_tensor, root_of, whole

_FILL_NEW_BUFFERS = (FUSED, "scan", "sort", "positions")


def plan_buffers(module: ir.Module) -> None:
    for function in mlir.functions(module):
        _Planner(function).run()
        declare_writes(function)
    mlir.clean(module)


class _Planner:
    def __init__(self, function: ir.OpView) -> None:
        self.body, self.shapes = mlir.body(function), Shapes()
        self.known_origins: dict[ir.Value, set[ir.Value | None]] = {}

    def copy(self, source: ir.Value, reason: str, into: tuple[ir.Value, Window] | None = None) -> ir.Value:
        op = Generic(mlir.owner(make_copy(self.shapes, source, self.shapes.of(source))), self.shapes)
        return kernel_of(op, reason, into)

    def run(self) -> None:
        stores = [op for op in self.body.operations if intrinsics.name_of(op) == "store"]
        last = mlir.terminator(self.body)
        for op in stores:  # Every view that a result or a store needs must come before the first of them.
            op.move_before(last)
        self.block(self.body, {root_of(op.operands[1]) for op in stores})
        with ir.InsertionPoint(stores[0] if stores else last), last.location:
            self.place_results(last)
            # Every source is made safe before any argument is overwritten, as arguments may swap.
            for op in stores:
                origins = self.origins(op.operands[0])
                if origins != {root_of(op.operands[1])} and not self.are_fresh(origins):
                    op.operands[0] = self.copy(op.operands[0], "it keeps a value that is about to be overwritten")
        for op in stores:
            source, target = op.operands
            with ir.InsertionPoint(op), op.location:
                if self.origins(source) != {root_of(target)}:
                    op.operands[0] = self.copy(
                        source, "it writes a `mut` argument", (target, whole(self.shapes.of(target)))
                    )
                    op.operands[0].owner.attributes[OVERWRITES] = ir.UnitAttr.get()

    def spare_copies(self, block: ir.Block, owned: set[ir.Value]) -> None:
        """Clears the way for each op that takes a buffer over, where that costs less than copying the buffer."""
        owned = set(owned)
        for op in list(block.operations):
            for root in (root for root in dict.fromkeys(roots_taken(op)) if root in owned):
                if parts_outliving(self.shapes, root, op) is None:
                    wait_for_readers(root, op)
                parts = parts_outliving(self.shapes, root, op)
                if parts and self.are_smaller(parts, root):
                    for part, uses in parts.items():
                        with ir.InsertionPoint(op), op.location:
                            copy = self.copy(part, "it keeps a part that is about to be overwritten")
                        for use in uses:
                            use.user.operands[use.position] = copy
            if makes_buffers(op):
                owned.update(op.results)

    def are_smaller(self, parts: Iterable[ir.Value], root: ir.Value) -> bool:
        """They are also if the whole has a size that may grow while they do not."""
        few, many = (sum((sizes.product(self.shapes.of(x)) for x in xs), sizes.ZERO) for xs in (parts, [root]))
        return not set(many.symbols()) <= set(few.symbols()) or sizes.estimate(few) < sizes.estimate(many)

    def block(self, block: ir.Block, owned: set[ir.Value]) -> None:
        owned = owned | {value for value in block.arguments if is_tensor(value)}
        self.spare_copies(block, owned)
        ops = list(block.operations)
        reads = [Counter(roots_read(op)) for op in ops]
        last_read = {root: i for i, roots in enumerate(reads) for root in roots}
        is_function = block == self.body
        # The runtime frees whatever is left when a call ends.
        kept = {
            root for op, roots in zip(ops, reads, strict=True) for root in roots if intrinsics.name_of(op) == "store"
        }
        for i, op in enumerate(ops):
            with ir.InsertionPoint(op), op.location:
                self.release(owned, [root for root in owned if last_read.get(root, -1) < i and root not in kept])
                dying = {root for root in owned if last_read.get(root, -1) == i}
                for position in taken_operands(op):
                    value = op.operands[position]
                    if (root := root_of(value)) in dying and reads[i][root] == 1 and self.shapes.is_whole(value):
                        owned.remove(root)
                    else:
                        op.operands[position] = self.copy(value, "it copies a value that is needed again")
                if op.name == "scf.if":
                    owned -= dying
                if op.name in ("scf.if", "scf.for"):
                    for inner in mlir.blocks(op):
                        self.block(inner, dying if op.name == "scf.if" else set())
                if op is ops[-1] and not is_function:
                    self.release(owned, list(owned))
                if makes_buffers(op):
                    owned |= {value for value in op.results if is_tensor(value)}
        for op in ops:
            if op.name == "tensor.insert_slice":
                with ir.InsertionPoint(op), op.location:
                    result = self.copy(op.operands[0], "it is an update", (op.operands[1], self.shapes.window_of(op)))
                op.result.replace_all_uses_with(result)
                op.erase()

    def release(self, owned: set[ir.Value], roots: Iterable[ir.Value]) -> None:
        for root in list(roots):
            if intrinsics.name_of(mlir.defining_op(root)) not in intrinsics.BORROWED:
                intrinsics.call("release", [root])
            owned.remove(root)

    def origins(self, value: ir.Value) -> set[ir.Value | None]:
        """The tensors whose buffer `value` may be all of. None stands for anything else."""
        if value not in self.known_origins:  # Both sides of each `if` in a row may lead back to the one before.
            self.known_origins[value] = self.find_origins(value)
        return self.known_origins[value]

    def find_origins(self, value: ir.Value) -> set[ir.Value | None]:
        if not self.shapes.is_whole(value):
            return {None}
        root = root_of(value)
        op = mlir.defining_op(root)
        if op is not None and intrinsics.name_of(op) == "scatter":
            return self.origins(op.operands[taken_operands(op)[0]])
        if op is None or op.name not in (FUSED, "scf.for", "scf.if"):
            return {root}
        position = mlir.results(op).index(root)
        if op.name == "scf.if":
            then, otherwise = (self.origins(mlir.terminator(block).operands[position]) for block in mlir.blocks(op))
            # An older buffer and a branch's own cannot share a place: the branch may read one as it writes the other.
            inside = {result for inner in mlir.walk(op) for result in inner.results}
            return then | otherwise if then == otherwise or then | otherwise <= inside else {None}
        start = op.operands[position - len(op.results)]
        if op.name == FUSED:
            return {root} if mlir.defined_by(start, "tensor.empty") else self.origins(start)
        stays = self.origins(mlir.yielded(mlir.body(op))[position]) == {mlir.carried(op)[position]}
        return self.origins(start) if stays else {None}

    def are_fresh(self, origins: Iterable[ir.Value | None]) -> bool:
        makers = [None if origin is None else mlir.defining_op(origin) for origin in origins]
        return all(op is not None and (intrinsics.name_of(op) or op.name) in _FILL_NEW_BUFFERS for op in makers)

    def place_results(self, last: ir.OpView) -> None:
        placed: set[ir.Value | None] = set()
        for index, value in enumerate(list(last.operands)):
            if not is_tensor(value):
                continue
            origins, shape = self.origins(value), self.shapes.of(value)
            is_free = self.are_fresh(origins) and not origins & placed
            if not is_free or not all(self.can_allocate(origin, shape) for origin in filter(None, origins)):
                last.operands[index] = self.copy(value, "it copies a result")
                origins = {last.operands[index]}
            placed |= origins
            for origin in filter(None, origins):
                maker = mlir.owner(origin)
                maker.attributes[f"ss.result{mlir.results(maker).index(origin)}"] = mlir.integers([index])

    def can_allocate(self, origin: ir.Value, shape: Sequence[sizes.Size]) -> bool:
        """Whether a result's shape is already known, and right, where `origin` is made."""
        volume = sizes.product(self.shapes.of(origin))
        return volume == sizes.product(shape) and volume != 0
