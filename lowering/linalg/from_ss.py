"""Lowers the `ss` dialect to linalg on tensors, op by op, into a new module of upstream dialects.

Each op that computes becomes one `linalg.generic`. A broadcast is only an indexing map, and most reshapes vanish.

    %2 = ss.map sub %x, %peak : f32[n d]    =>    %2 = linalg.generic (d0, d1), (d0) -> (d0, d1) ins(%x, %peak) { arith.subf }
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch_mlir import ir

from shapescript.dialect import mlir, ops, scalars, sizes
from shapescript.dialect.attributes import from_attribute, to_attribute
from shapescript.dialect.autodiff.activity import leaf_of
from shapescript.dialect.builder import operand_dtype
from shapescript.dialect.lines import Line
from shapescript.dialect.sizes import ZERO, Size, product
from shapescript.dialect.types import DType
from shapescript.lowering.linalg import intrinsics
from shapescript.lowering.linalg.factors import Factored, Factors, finest, flat, numbered, partition, refined, unsplit
from shapescript.lowering.linalg.generics import WINDOW, Input, loop_index, make_generic
from shapescript.lowering.linalg.shapes import Shapes, Window, row_major, tensor_type, whole

_PLUS, _TIMES = (functools.partial(scalars.op, name) for name in ("arith.addi", "arith.muli"))


def lower_to_linalg(module: ir.Module) -> ir.Module:
    lowered = ir.Module.create()
    with ir.InsertionPoint(lowered.body):
        for function in mlir.functions(module):
            with function.location:
                _Lowering(function).function()
    mlir.clean(lowered)
    return lowered


def _element(value: ir.Value) -> ir.Type:
    return mlir.element_type(ops.from_mlir(value.type).dtype)


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ops.Tensor)


def _plain_axes(value: ir.Value) -> tuple[Factors, ...]:
    return tuple(map(unsplit, ops.tensor_type(value).shape))


def _whole(value: Factored | ir.Value) -> ir.Value:
    """As an intrinsic takes it: dense, with a dimension for each axis."""
    return value.dense().plain().tensor if isinstance(value, Factored) else value


class _Lowering:
    """The method `ss_map` lowers `ss.map`, and so on. Each returns the op's results."""

    def __init__(self, source: ir.OpView) -> None:
        self.source, self.shapes = source, Shapes()
        self.values: dict[ir.Value, Any] = {}  # a `Factored` for a tensor, and an `ir.Value` for a scalar
        wishes = from_attribute(source.attributes["ss.schedule"]) if "ss.schedule" in source.attributes else {}
        self.schedule: dict[str | None, int] = wishes
        self.frozen = mlir.numbers(source, intrinsics.FROZEN) if intrinsics.FROZEN in source.attributes else []
        self.joined: list[ir.OpView] = []  # the last range check, with those that it joins

    def function(self) -> None:
        block = mlir.body(self.source)
        inputs, returned = [a.type for a in block.arguments], list(mlir.terminator(block).operands)
        function = mlir.new_function(mlir.function_name(self.source), inputs)
        with ir.InsertionPoint(entry := mlir.body(function)):
            values = self.block(block, mlir.arguments(entry))
            mlir.finish_function(function, [x.plain().tensor if isinstance(x, Factored) else x for x in values])
        function.attributes["ss.dtypes"] = ir.ArrayAttr.get(
            [ir.StringAttr.get(str(ops.from_mlir(v.type).dtype)) for v in returned]
        )

    def block(self, block: ir.Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        *body, last = block.operations
        for op in body:
            with op.location:
                lower: Callable[..., Any] = getattr(self, op.operation.name.replace(".", "_"))
                results = lower(op, *(self.values[operand] for operand in op.operands))
            self.values.update(zip(op.results, results if isinstance(results, list) else [results], strict=True))
        return [self.values[operand] for operand in last.operands]

    def generic(
        self,
        op: ir.OpView,
        axes: Sequence[Factors],
        inputs: Sequence[Input],
        compute: Callable[..., ir.Value],
        summed: Sequence[Size] = (),
        combiner: str | None = None,
    ) -> Factored:
        extents = flat(axes)
        tensor = make_generic(
            self.shapes,
            [*extents, *summed],
            inputs,
            _element(op.result),
            compute,
            len(extents),
            combiner if summed else None,
        )
        if self.schedule:
            names = [axis.name for axis in ops.tensor_type(op.result).axes]
            wishes = [
                self.schedule.get(name, -1) if len(axis) == 1 else -1
                for name, axis in zip(names, axes, strict=True)
                for _ in axis
            ]
            mlir.owner(tensor).attributes["ss.tiles"] = mlir.integers(wishes)
        return Factored(self.shapes, tensor, tuple(axes))

    def broadcast_axes(self, op: ir.OpView, operands: Sequence[Factored]) -> list[Factors]:
        return [finest([*(x.axes[i] for x in operands), own]) for i, own in enumerate(_plain_axes(op.result))]

    def broadcast_input(self, x: Factored, axes: Sequence[Factors]) -> Input:
        x = x.refactored(axis if own else () for own, axis in zip(x.axes, axes, strict=True))
        return x.tensor, tuple(loop for own, loops in zip(x.axes, numbered(axes), strict=True) if own for loop in loops)

    def arith_constant(self, op: ir.OpView) -> ir.Value:
        return op.operation.clone().result

    def ss_symbol(self, op: ir.OpView, value: ir.Value) -> ir.Value:
        if not isinstance(value.type, ir.IndexType):
            value = scalars.op("arith.index_cast", value, to=ir.IndexType.get())
        self.shapes.symbol(value, mlir.text(op, "symbol"))
        return value

    def ss_size(self, op: ir.OpView, *symbols: ir.Value) -> ir.Value:
        return self.shapes.emit(sizes.parse(mlir.text(op, "expression")))

    def borrowed(self, name: str, op: ir.OpView, operands: Sequence[ir.Value]) -> Any:
        if not _is_tensor(op.result):
            return intrinsics.call(name, operands, [op.result.type]).result
        axes = _plain_axes(op.result)
        return Factored(
            self.shapes, intrinsics.call_for_tensor(name, operands, self.shapes, flat(axes), _element(op.result)), axes
        )

    def ss_argument(self, op: ir.OpView, slot: ir.Value, *shape: ir.Value) -> Any:
        value = self.borrowed("argument", op, [slot])
        if (
            isinstance(value, Factored)
            and "leaf" in op.attributes
            and self.frozen
            and leaf_of(op)[0].number in self.frozen
        ):
            mlir.owner(value.tensor).attributes[intrinsics.FROZEN] = ir.UnitAttr.get()
        return value

    def ss_receive(self, op: ir.OpView, *shape: ir.Value) -> Any:
        return self.borrowed("receive", op, [])

    def elementwise(self, op: ir.OpView, function: str, sources: Sequence[ir.Value]) -> Any:
        types, operands = [ops.from_mlir(v.type) for v in sources], [self.values[v] for v in sources]
        tensors = [x for x in operands if isinstance(x, Factored)]

        def compute(*elements: ir.Value) -> ir.Value:
            rest = iter(elements)
            typed = [
                (next(rest) if isinstance(x, Factored) else x, t.dtype) for x, t in zip(operands, types, strict=True)
            ]
            return scalars.apply(function, typed, operand_dtype(function, types), ops.from_mlir(op.result.type).dtype)

        if not _is_tensor(op.result):
            return compute()
        axes = self.broadcast_axes(op, tensors)
        return self.generic(op, axes, [self.broadcast_input(x, axes) for x in tensors], compute)

    def ss_map(self, op: ir.OpView, *operands: Any) -> Any:
        return self.elementwise(op, mlir.text(op, "function"), op.operands)

    def ss_broadcast(self, op: ir.OpView, *operands: Any) -> Any:
        return self.elementwise(op, "convert", op.operands[:1])

    def ss_iota(self, op: ir.OpView, size: ir.Value) -> Factored:
        axes = _plain_axes(op.result)
        return self.generic(
            op,
            axes,
            [],
            lambda: (
                scalars.convert(loop_index(0), DType.I64, DType.I64)
                if axes[0]
                else mlir.constant(0, _element(op.result))
            ),
        )

    def labelled(
        self,
        op: ir.OpView,
        operands: Sequence[tuple[Factored, Sequence[int]]],
        compute: Callable[..., ir.Value],
        combiner: str,
    ) -> Factored:
        """An op whose result axis `i` has label `i`, and which reduces over greater labels."""
        rank = ops.tensor_type(op.result).rank
        count = max(rank, *(label + 1 for _, labels in operands for label in labels), 0)
        choices = [[(), *(x.axes[labels.index(k)] for x, labels in operands if k in labels)] for k in range(count)]
        axes = [*map(finest, choices[:rank]), *map(refined, choices[rank:])]
        loops = numbered(axes)
        inputs = [
            (x.refactored(axes[k] for k in labels).tensor, tuple(i for k in labels for i in loops[k]))
            for x, labels in operands
        ]
        return self.generic(op, axes[:rank], inputs, compute, flat(axes[rank:]), combiner)

    def ss_reduce(self, op: ir.OpView, x: Factored) -> Factored:
        reduced, rank = mlir.numbers(op, "axes"), len(x.axes)
        labels = [rank + reduced.index(i) if i in reduced else i for i in range(rank)]
        return self.labelled(op, [(x, labels)], lambda element: element, mlir.text(op, "function"))

    def ss_contract(self, op: ir.OpView, a: Factored, b: Factored) -> Factored:
        source, result = (ops.tensor_type(v).dtype for v in (op.operands[0], op.result))

        def compute(*elements: ir.Value) -> ir.Value:
            return scalars.FUNCTIONS["mul"].emit(result, *(scalars.convert(x, source, result) for x in elements))

        return self.labelled(
            op, [(a, mlir.numbers(op, "left_labels")), (b, mlir.numbers(op, "right_labels"))], compute, "add"
        )

    def ss_rearrange(self, op: ir.OpView, x: Factored, *_: ir.Value) -> Factored:
        parts = ops.runs([ops.size_of(v) for v in op.operands[1:]], mlir.numbers(op, "splits"))
        x = x.refactored(factors for axis, run in zip(x.axes, parts, strict=True) for factors in partition(axis, run))
        order, dimensions = mlir.numbers(op, "order"), numbered(x.axes)
        moved = [d for i in order for d in dimensions[i]]
        axes = tuple(tuple(flat(run)) for run in ops.runs([x.axes[i] for i in order], mlir.numbers(op, "merges")))
        if moved == sorted(moved):
            return x.refactored(axes)
        return self.generic(
            op, axes, [(x.tensor, tuple(moved.index(d) for d in range(len(moved))))], lambda element: element
        )

    def ss_cast(self, op: ir.OpView, x: Factored, *_: ir.Value) -> Factored:
        shape = ops.tensor_type(op.result).shape
        changed = [product(axis) != size for axis, size in zip(x.axes, shape, strict=True)]
        if not any(changed):
            return x
        x = x.refactored((product(axis),) if differs else axis for axis, differs in zip(x.axes, changed, strict=True))
        axes = tuple((size,) if differs else axis for axis, size, differs in zip(x.axes, shape, changed, strict=True))
        return Factored(self.shapes, self.window(x, whole(flat(axes)), is_cast=True), axes, x.is_dense).without_units()

    def window(self, x: Factored, window: Window, is_cast: bool = False) -> ir.Value:
        if _fits(window, flat(x.axes)):
            return self.shapes.slice(x.tensor, window, is_cast)
        return self.shapes.empty(window.lengths, x.tensor.type.element_type)

    def windowed(
        self, x: Factored, starts: Sequence[Size], lengths: Sequence[Size], steps: Sequence[int]
    ) -> tuple[Factored, Window, tuple[Factors, ...]]:
        """Gives each axis that is cut a dimension of its own. Returns the window over dimensions, and its axes."""
        cuts = [
            None if (a, n, s) == (ZERO, product(axis), 1) else (a, n, s)
            for axis, a, n, s in zip(x.axes, starts, lengths, steps, strict=True)
        ]
        x = x.refactored((product(axis),) if cut else axis for axis, cut in zip(x.axes, cuts, strict=True))
        parts = [[cut] if cut else [(ZERO, size, 1) for size in axis] for axis, cut in zip(x.axes, cuts, strict=True)]
        triples = [triple for part in parts for triple in part]
        window = Window([t[0] for t in triples], [t[1] for t in triples], [t[2] for t in triples])
        return x, window, tuple(tuple(length for _, length, _ in part) for part in parts)

    def ss_slice(self, op: ir.OpView, x: Factored, *_: ir.Value) -> Factored:
        bounds = [ops.size_of(v) for v in op.operands[1:]]
        x, window, axes = self.windowed(x, bounds[: len(x.axes)], bounds[len(x.axes) :], mlir.numbers(op, "steps"))
        return Factored(self.shapes, self.window(x, window), axes, is_dense=False).without_units()

    def ss_update(self, op: ir.OpView, x: Factored, part: Factored, *_: ir.Value) -> Factored:
        starts = [ops.size_of(v) for v in op.operands[2:]]
        target, window, axes = self.windowed(
            x, starts, ops.tensor_type(op.operands[1]).shape, mlir.numbers(op, "steps")
        )
        if not _fits(window, flat(target.axes)):
            return x
        tensor = self.shapes.windowed(
            "tensor.insert_slice", [target.tensor.type], [part.refactored(axes).tensor, target.tensor], window
        ).result
        return Factored(self.shapes, tensor, target.axes).without_units()

    def ss_gather(self, op: ir.OpView, x: Factored, *indices: Factored) -> Factored:
        return self.read(op, x, mlir.numbers(op, "follows"), indices, lambda elements, _: elements)

    def ss_window(self, op: ir.OpView, x: Factored, *_: ir.Value) -> Factored:
        lines, source, shape = ops.lines_of(op), ops.tensor_type(op.operands[0]).shape, ops.tensor_type(op.result).shape
        follows = [
            line.axis if line.axis is not None and shape[line.axis] == size else -1
            for line, size in zip(lines, source, strict=True)
        ]
        moving = [line for line, axis in zip(lines, follows, strict=True) if axis < 0]
        known = {size: self.shapes.emit(size) for line in moving for size in (line.start, *line.steps.values())}

        def i64(value: ir.Value | Size) -> ir.Value:
            if isinstance(value, Size) and value.literal is not None:
                return mlir.constant(value.literal, mlir.element_type(DType.I64))
            return scalars.convert(known[value] if isinstance(value, Size) else value, DType.I64, DType.I64)

        def place(line: Line, axes: Sequence[Factors]) -> ir.Value:
            terms = [i64(line.start)] if line.start != 0 or not any(axes[axis] for axis in line.steps) else []
            for axis, step in line.steps.items():
                for loop, stride in zip(numbered(axes)[axis], row_major(axes[axis]), strict=True):
                    factors = [i64(step)] * (step != 1) + ([i64(self.shapes.emit(stride))] if stride != 1 else [])
                    terms.append(functools.reduce(_TIMES, factors, i64(loop_index(loop))))
            return functools.reduce(_PLUS, terms)

        result = self.read(op, x, follows, [], lambda _, axes: [place(line, axes) for line in moving])
        if not mlir.number(op, "padded"):
            mlir.owner(result.tensor).attributes[WINDOW] = ir.UnitAttr.get()
        return result

    def read(
        self,
        op: ir.OpView,
        x: Factored,
        follows: Sequence[int],
        indices: Sequence[Factored],
        compute_places: Callable[[Sequence[ir.Value], Sequence[Factors]], Sequence[ir.Value]],
    ) -> Factored:
        """Makes a generic that reads each axis of `x` along the result axis that it follows, or else at a computed place."""
        axes = self.broadcast_axes(op, indices)
        for own, i in zip(x.axes, follows, strict=True):
            if i >= 0:
                axes[i] = finest([axes[i], own])
        source = x.refactored(axes[i] if i >= 0 else (product(own),) for own, i in zip(x.axes, follows, strict=True))
        limits = [self.shapes.emit(product(own)) for own, i in zip(x.axes, follows, strict=True) if i < 0]
        element = _element(op.result)

        def compute(*elements: ir.Value) -> ir.Value:
            computed = [
                scalars.op("arith.index_cast", at, to=ir.IndexType.get()) for at in compute_places(elements, axes)
            ]
            rest = iter(computed)
            place = [at for i in follows for at in ([next(rest)] if i < 0 else map(loop_index, numbered(axes)[i]))]
            if not mlir.number(op, "padded") or not computed:
                return mlir.create("tensor.extract", [element], [source.tensor, *place]).result
            inside = (scalars.compare("ult", at, limit) for at, limit in zip(computed, limits, strict=True))
            guard = mlir.new_if(functools.reduce(functools.partial(scalars.op, "arith.andi"), inside), [element])
            with ir.InsertionPoint(mlir.body(guard)):
                mlir.yield_([mlir.create("tensor.extract", [element], [source.tensor, *place]).result])
            with ir.InsertionPoint(mlir.body(guard, 1)):
                mlir.yield_([mlir.constant(0, element)])
            return guard.result

        return self.generic(op, axes, [self.broadcast_input(index, axes) for index in indices], compute)

    def primitive(
        self, name: str, result: ir.Value, operands: Sequence[ir.Value], **attributes: ir.Attribute
    ) -> Factored:
        shape = ops.tensor_type(result).shape
        tensor = intrinsics.call_for_tensor(name, operands, self.shapes, shape, _element(result), **attributes)
        return Factored(self.shapes, tensor, tuple((size,) for size in shape)).without_units()

    def ss_scan(self, op: ir.OpView, *operands: Any) -> Factored:
        attributes = {name: op.attributes[name] for name in op.attributes if name in ("function", "reversed")}
        if "working" in op.attributes:  # Linalg's integers have no sign.
            source, result = (str(ops.tensor_type(value).dtype) for value in (op.operands[0], op.result))
            attributes["dtypes"] = to_attribute([source, mlir.text(op, "working"), result])
        return self.primitive(op.name.removeprefix("ss."), op.result, list(map(_whole, operands)), **attributes)

    ss_sort = ss_scatter = ss_scan

    def ss_compact(self, op: ir.OpView, x: Factored) -> list[Any]:
        mask, i64 = x.dense().plain().tensor, mlir.element_type(DType.I64)
        blocks = sizes.cdiv(product(x.axes[0]), intrinsics.COMPACTION_BLOCK)
        # Each block's hits are counted, the counts are summed up, and then each block knows where to write.
        counts = intrinsics.call_for_tensor("count", [mask], self.shapes, [sizes.ONE, blocks + 1, sizes.ONE], i64)
        starts = intrinsics.call_for_tensor("scan", [counts], self.shapes, [sizes.ONE, blocks + 1, sizes.ONE], i64)
        total = mlir.create("tensor.extract", [i64], [starts, *map(self.shapes.emit, (ZERO, blocks, ZERO))]).result
        return [self.ss_symbol(op, total), self.primitive("positions", op.results[1], [mask, starts])]

    def ss_coordinate(self, op: ir.OpView, x: Factored, *_: ir.Value) -> Factored:
        shape, axis = [ops.size_of(value) for value in op.operands[1:]], mlir.number(op, "axis")
        i64 = functools.partial(scalars.convert, source=DType.I64, target=DType.I64)
        f64 = functools.partial(scalars.convert, source=DType.I64, target=DType.F64)

        def divider(divisor: Size) -> Callable[[ir.Value], ir.Value]:
            """No CPU divides integer vectors. In f64 this is exact below 2^50, which no mask's size reaches."""
            if divisor == 1:
                return lambda position: position
            inverse = scalars.op("arith.divf", mlir.constant(1, ir.F64Type.get()), f64(self.shapes.emit(divisor)))

            def divide(position: ir.Value) -> ir.Value:
                middle = scalars.op("arith.addf", f64(position), mlir.constant(0.5, inverse.type))
                return scalars.convert(scalars.op("arith.mulf", middle, inverse), DType.F64, DType.I64)

            return divide

        steps, laps, size = (
            divider(product(shape[axis + 1 :])),
            divider(product(shape[axis:])),
            i64(self.shapes.emit(shape[axis])),
        )

        def compute(position: ir.Value) -> ir.Value:
            return (
                scalars.op("arith.subi", steps(position), scalars.op("arith.muli", laps(position), size))
                if axis
                else steps(position)
            )

        return self.generic(op, x.axes, [self.broadcast_input(x, x.axes)], compute)

    def ss_read(self, op: ir.OpView, x: Factored) -> ir.Value:
        return mlir.create("tensor.extract", [op.result.type], [x.tensor]).result

    def ss_claim(self, op: ir.OpView, *operands: Any) -> list[Any]:
        intrinsics.call(
            "claim", [x.tensor if isinstance(x, Factored) else x for x in operands], site=op.attributes["site"]
        )
        return []

    def ss_range_check(self, op: ir.OpView, is_on: ir.Value, x: Factored, *rest: ir.Value) -> list[Any]:
        tensor = x.tensor if self.shapes.layout(x.tensor).is_dense else x.dense().tensor
        type_ = ops.tensor_type(op.operands[1])
        step_axes, joins = (mlir.number(op, name) if name in op.attributes else 0 for name in ("step_axes", "joins"))
        operands = [is_on, tensor, self.shapes.emit(product(type_.shape[:step_axes])), *rest]
        attributes = {
            name: op.attributes[name] for name in ("site", "above", "below", "joins") if name in op.attributes
        }
        check = intrinsics.call("range_check", operands, (), dtype=ir.StringAttr.get(str(type_.dtype)), **attributes)
        # One kernel must make all the checks that are joined, so no dense copy may stand between them.
        earlier = self.joined if joins else []
        for other in earlier:
            other.move_before(check)
        self.joined = [*earlier, check]
        return []

    def ss_extern(self, op: ir.OpView, *operands: Any) -> list[Any]:
        intrinsics.call("extern", list(map(_whole, operands)), described=op.attributes["callee"])
        return []

    def ss_report(self, op: ir.OpView, *operands: Any) -> list[Any]:
        """The runtime serves it as it does an extern."""
        intrinsics.call("extern", list(map(_whole, operands)), described=op.attributes["described"])
        return []

    def ss_store(self, op: ir.OpView, source: Factored, target: Factored) -> list[Any]:
        intrinsics.call("store", [source.refactored(target.axes).tensor, target.tensor])
        return []

    def carry(self, values: Sequence[Any], axes: Sequence[tuple[Factors, ...] | None]) -> list[ir.Value]:
        return [x if own is None else x.refactored(own).tensor for x, own in zip(values, axes, strict=True)]

    def carried(self, values: Sequence[ir.Value], axes: Sequence[tuple[Factors, ...] | None]) -> list[Any]:
        return [
            value if own is None else Factored(self.shapes, value, own) for value, own in zip(values, axes, strict=True)
        ]

    def scf_for(self, op: ir.OpView, start: ir.Value, stop: ir.Value, step: ir.Value, *initial: Any) -> list[Any]:
        axes = [x.axes if isinstance(x, Factored) else None for x in initial]
        loop = mlir.new_for(start, stop, step, self.carry(initial, axes))
        if "breaks" in op.attributes:
            loop.attributes["breaks"] = op.attributes["breaks"]
        with ir.InsertionPoint(mlir.body(loop)):
            mlir.yield_(
                self.carry(
                    self.block(mlir.body(op), [mlir.counter(loop), *self.carried(mlir.carried(loop), axes)]), axes
                )
            )
        return self.carried(loop.results, axes)

    def scf_if(self, op: ir.OpView, condition: ir.Value) -> list[Any]:
        axes = [_plain_axes(result) if _is_tensor(result) else None for result in op.results]
        types = [
            r.type if own is None else tensor_type(flat(own), _element(r))
            for r, own in zip(op.results, axes, strict=True)
        ]
        branch = mlir.new_if(condition, types)
        for old, new in zip(mlir.blocks(op), mlir.blocks(branch), strict=True):
            with ir.InsertionPoint(new):
                mlir.yield_(self.carry(self.block(old, []), axes))
        return self.carried(branch.results, axes)


def _fits(window: Window, shape: Sequence[Size]) -> bool:
    """MLIR rejects a window that is out of bounds in plain numbers. It is empty, or behind a claim that fails."""
    for start, length, step, size in zip(window.starts, window.lengths, window.steps, shape, strict=True):
        first, count, limit = start.literal, length.literal, size.literal
        if count == 0 or limit == 0 or (first or 0) < 0 or (count or 0) < 0:
            return False
        if first is not None and limit is not None and first + ((count or 1) - 1) * step >= limit:
            return False
    return True
