"""Folds elementwise ops into the ops that read them, so that their results never reach memory.

Ops are visited last to first. Each learns the sites where it would be computed: a root op that stays, and a map from
that root's loops to its own. Then every root is emitted once, with all its producers in its body.

    %1 = linalg.generic ins(%x) { math.exp }      =>    %2 = linalg.generic ins(%x) { math.exp, arith.negf }
    %2 = linalg.generic ins(%1) { arith.negf }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from functools import partial

from torch_mlir import ir

from shapescript.dialect import mlir
from shapescript.lowering.linalg.constants import Constants
from shapescript.lowering.linalg.generics import CASTS, WINDOW, Generic, Input, Map, loop_index, make_generic
from shapescript.lowering.linalg.shapes import VIEWS, Shapes, tensor_type

Site = tuple[Generic, Map]
_MAX_BODY = 400  # keeps a very long chain from making one enormous loop body
_MAX_COPIES = 3
_CHEAP = 8


def fuse_elementwise(module: ir.Module) -> None:
    for function in mlir.functions(module):
        for op in list(mlir.walk(function)):
            if op.operation.name in VIEWS:
                _view_before_widening(op)
        mlir.erase_dead_ops(mlir.body(function))
        constants = Constants(function, Shapes())
        kept = set(filter(constants.is_worth_keeping, constants.sources))
        for op in list(mlir.walk(function))[::-1]:
            if op.operation.name in ("func.func", "scf.for", "scf.if"):
                for block in mlir.blocks(op):
                    ElementwiseFuser(block, kept).run()
    mlir.clean(module)


def _index(map_: Map, loop: int) -> ir.Value:
    return loop_index(map_[loop])


def _moves_only(op: Generic) -> bool:
    return len(op.inputs) == 1 and all(inner.name in CASTS for inner in op.body)


def _view_before_widening(view: ir.OpView) -> None:
    """A view of a widened tensor becomes a widened view, which its readers can then widen for themselves."""
    shapes, source = Shapes(), mlir.defined_by(view.operands[0], "linalg.generic")
    if source is None or source.operation.block != view.operation.block:  # A loop would widen it at every step.
        return
    if (op := Generic(source, shapes)).combiner or not op.body or not _moves_only(op):
        return
    ((narrow, map_),) = op.inputs
    if map_ == tuple(range(op.rank)) and shapes.is_whole(narrow):
        with ir.InsertionPoint(view), source.location:
            shape = shapes.of(view.result)
            copy = view.operation.clone()
            copy.operands[0] = narrow
            copy.result.set_type(tensor_type(shape, narrow.type.element_type))
            inputs = [(copy.result, tuple(range(len(shape))))]
            widened = make_generic(shapes, shape, inputs, op.element, lambda x: op.replay([x], loop_index))
        view.result.replace_all_uses_with(widened)


def _keeps_sums_together(producer: Generic, root: Generic, map_: Map) -> bool:
    """A product wants its summed loops next to each other in memory, so that they make one long loop."""
    loops = [map_[i] for i in producer.inputs[0][1]]
    summed = [i for i, loop in enumerate(loops) if loop >= root.rank]
    return not summed or loops[summed[0] : summed[-1] + 1] == list(range(root.rank, len(root.extents)))


class ElementwiseFuser:
    def __init__(self, block: ir.Block, kept: Container[ir.Value] = ()) -> None:
        """The `kept` constants are computed once, so their work is folded only into others of them."""
        self.shapes, self.kept = Shapes(), kept
        self.ops: dict[ir.Value, Generic] = {}  # producers first
        self.seen: set[ir.Value] = set()
        self.fused: set[tuple[Generic, Site]] = set()
        self.sizes: dict[Generic, int] = defaultdict(int)
        # What is cheap to compute from loop positions alone: constants, ranges and masks.
        self.made_from_nothing: dict[Generic, int] = {}
        for op in block.operations:
            if op.name == "linalg.generic":
                self.admit(op.result)

    def admit(self, value: ir.Value, depth: int = 0) -> int:
        """Takes in the block's own ops, and outer ones that are made from nothing. Gives the cost of making it so."""
        source = mlir.defined_by(value, "linalg.generic")
        if source is not None and value not in self.seen and depth <= _CHEAP:
            self.seen.add(value)
            op = Generic(source, self.shapes)
            cost = op.cost + sum(self.admit(inner, depth + 1) for inner, _ in op.inputs)
            if not op.combiner and not op.gathered and cost <= _CHEAP:
                self.made_from_nothing[op] = cost
            if op in self.made_from_nothing or not depth:
                self.ops[value] = op
        return self.made_from_nothing.get(self.ops[value], _MAX_BODY) if value in self.ops else _MAX_BODY

    def is_free_at(self, op: Generic, place: Site) -> bool:
        root, map_ = place
        if _moves_only(op):
            return not root.contraction or _keeps_sums_together(op, root, map_)
        return WINDOW in op.op.attributes or (op in self.made_from_nothing and not root.contraction)

    def is_worth_it(self, op: Generic, places: set[Site]) -> bool:
        if any(len(map_) < len(root.extents) or self.sizes[root] > _MAX_BODY for root, map_ in places):
            return False  # It would be computed again for each step of a loop that it does not have.
        wide_inputs = sum(len(map_) == op.rank for _, map_ in op.inputs)
        return len(places) == 1 or (
            len(places) <= _MAX_COPIES and op.cost <= 1 and wide_inputs <= 1 and not op.gathered
        )

    def run(self) -> None:
        places: dict[Generic, set[Site]] = defaultdict(set)
        roots = []
        for op in reversed(self.ops.values()):
            own = places[op]
            readers = [
                self.ops.get(user.result) if user.name == "linalg.generic" else None for user in mlir.users(op.result)
            ]
            chosen = set() if op.combiner else {place for place in own if self.is_free_at(op, place)}
            stays = op.result in self.kept and any(root.result not in self.kept for root, _ in own)
            if not op.combiner and all(readers) and not stays and self.is_worth_it(op, own):
                chosen = own
            self.fused |= {(op, place) for place in chosen}
            for root, _ in chosen:
                self.sizes[root] += len(op.body) + 1
            if chosen != own or not all(readers):
                roots.append(op)
                chosen = chosen | {(op, tuple(range(len(op.extents))))}
            for root, map_ in chosen:
                for value, inner in op.inputs:
                    if value in self.ops:
                        places[self.ops[value]].add((root, tuple(map_[loop] for loop in inner)))
        for root in roots:
            self.rebuild(root)

    def rebuild(self, root: Generic) -> None:
        order: dict[tuple[Generic, Map], list[Input]] = {}  # producers first
        inputs: dict[Input, None] = {}

        def visit(op: Generic, map_: Map) -> None:
            sources = [(value, tuple(map_[loop] for loop in inner)) for value, inner in op.inputs]
            for value, place in sources:
                producer = self.ops.get(value)
                if producer is None or (producer, (root, place)) not in self.fused:
                    inputs[value, place] = None
                elif (producer, place) not in order:
                    visit(producer, place)
            order[op, map_] = sources

        def compute(*elements: ir.Value) -> ir.Value:
            values = dict(zip(inputs, elements, strict=True))
            for (op, map_), sources in order.items():
                with op.op.location:
                    result = op.replay([values[source] for source in sources], partial(_index, map_))
                    values[op.result, map_] = result
            return result

        visit(root, tuple(range(len(root.extents))))
        if len(order) > 1:
            with ir.InsertionPoint(root.op), ir.Location.fused([op.op.location for op, _ in order]):
                result = make_generic(
                    self.shapes, root.extents, list(inputs), root.element, compute, root.rank, root.combiner
                )
            root.copy_hints(result)
            root.result.replace_all_uses_with(result)
