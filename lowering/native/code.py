"""A small builder for low-level code: 64-bit integers with operators, loops, and memory behind plain pointers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import mlir, scalars, sizes
from shapescript.dialect.scalars import op
from shapescript.dialect.sizes import Size, Symbol
from shapescript.dialect.types import DType
from shapescript.lowering.linalg.shapes import element_bytes
from shapescript.lowering.locations import symbol_suffix

Value: TypeAlias = ir.Value  # for use where `Int.ir` hides the module
CACHE_LINE = 64  # bytes


def integer(bits: int = 64) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def pointer() -> ir.Type:
    return ir.Type.parse("!llvm.ptr")


def vector_of(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType.get([lanes], element)


def lanes_of(value: ir.Value) -> int | None:
    return value.type.shape[0] if isinstance(value.type, ir.VectorType) else None


def element_of(value: ir.Value) -> ir.Type:
    type_: ir.Type = value.type
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


class Int:
    """An i64 that folds what is known, so that loops of no steps or of one are never emitted."""

    def __init__(self, value: Int | ir.Value | int) -> None:
        self._value: ir.Value | int = value._value if isinstance(value, Int) else value
        self.known = self._value if isinstance(self._value, int) else None

    @property
    def ir(self) -> ir.Value:
        return mlir.constant(self._value, integer()) if isinstance(self._value, int) else self._value

    def _apply(self, name: str, fold: Callable[[int, int], int], other: Int | int, neutral: int | None = None) -> Int:
        other = Int(other)
        if other.known is not None and (self.known is not None or other.known == neutral):
            return self if self.known is None else Int(fold(self.known, other.known))
        return Int(op(name, self.ir, other.ir))

    def __add__(self, other: Int | int) -> Int:
        return Int(other) if self.known == 0 else self._apply("arith.addi", int.__add__, other, 0)

    def __sub__(self, other: Int | int) -> Int:
        return self._apply("arith.subi", int.__sub__, other, 0)

    def __mul__(self, other: Int | int) -> Int:
        if 0 in (self.known, Int(other).known):
            return Int(0)
        return Int(other) if self.known == 1 else self._apply("arith.muli", int.__mul__, other, 1)

    def __floordiv__(self, other: Int | int) -> Int:
        """For a positive divisor and no negative dividend, as is `%`."""
        return self._apply("arith.divui", int.__floordiv__, other, 1)

    def __mod__(self, other: Int | int) -> Int:
        return self._apply("arith.remui", int.__mod__, other)

    def min(self, other: Int | int) -> Int:
        return self._apply("arith.minsi", min, other)

    def max(self, other: Int | int) -> Int:
        return self._apply("arith.maxsi", max, other)

    def __lt__(self, other: Int | int) -> Value:
        return scalars.compare("slt", self.ir, Int(other).ir)

    def __gt__(self, other: Int | int) -> Value:
        return Int(other) < self


def _floor_divide(a: Int, b: Int) -> Int:
    if b.known is not None and b.known > 0 and b.known.bit_count() == 1:
        return a._apply("arith.shrsi", int.__rshift__, b.known.bit_length() - 1, 0)
    return Int(scalars.divide(DType.I64, a.ir, b.ir)[0])


def evaluate(size: Size, symbols: Mapping[Symbol, Int]) -> Int:
    total = Int(0)
    for monomial, factor in size.terms:
        term = Int(int(factor))
        for atom, power in monomial:
            if isinstance(atom, sizes.Call):
                a, b = evaluate(atom.left, symbols), evaluate(atom.right, symbols)
                value = _floor_divide(a, b) if atom.function == "//" else getattr(a, atom.function)(b)
            else:
                assert isinstance(atom, Symbol)
                value = symbols[atom]
            for _ in range(power):
                term *= value
        total += term
    return total


Values = Sequence[ir.Value]
Step = Callable[[Int, Values], Values]


def fold(
    start: Int | int,
    stop: Int | int,
    step: Int | int,
    initial: Values,
    body: Step,
    unroll: bool = True,
) -> Values:
    start, stop, step = Int(start), Int(stop), Int(step)
    known = [bound.known for bound in (start, stop, step) if bound.known is not None]
    steps = len(range(*known)) if len(known) == 3 else None
    if steps is not None and steps <= 1:
        return body(start, initial) if steps else initial
    loop = mlir.new_for(start.ir, stop.ir, step.ir, initial)
    # Loops here are already vectorised and unrolled as meant; more of either only costs compile time.
    rolled = "" if unroll and steps is not None and steps <= 4 else ", unroll = <disable = true>"
    loop.attributes["loop_annotation"] = ir.Attribute.parse(
        f"#llvm.loop_annotation<vectorize = <disable = true>{rolled}>"
    )
    with ir.InsertionPoint(mlir.body(loop)):
        mlir.yield_(body(Int(mlir.counter(loop)), mlir.carried(loop)))
    return list(loop.results)


def repeat(
    start: Int | int, stop: Int | int, step: Int | int, body: Callable[[Int], object], unroll: bool = True
) -> None:
    def each(position: Int, nothing: Values) -> Values:
        body(position)
        return nothing

    fold(start, stop, step, [], each, unroll)


def choose(condition: ir.Value, then: Callable[[], Values], otherwise: Values) -> Values:
    branch = mlir.new_if(condition, [value.type for value in otherwise])
    with ir.InsertionPoint(mlir.body(branch)):
        mlir.yield_(then())
    with ir.InsertionPoint(mlir.body(branch, 1)):
        mlir.yield_(otherwise)
    return list(branch.results)


def either(condition: ir.Value, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    branch = mlir.new_if(condition)
    for block, emit in zip(mlir.blocks(branch), (then, otherwise), strict=True):
        with ir.InsertionPoint(block):
            emit()
            mlir.yield_()


@contextmanager
def when(condition: ir.Value) -> Iterator[None]:
    with ir.InsertionPoint(mlir.body(mlir.new_if(condition, has_else=False))):
        yield
        mlir.yield_()


def advance(address: ir.Value, count: Int | ir.Value | int, element: ir.Type) -> ir.Value:
    """The address `count` elements on. A vector of counts gives a vector of addresses."""
    if isinstance(count, Int | int):
        if Int(count).known == 0:
            return address
        count = Int(count).ir
    dynamic = ir.DenseI32ArrayAttr.get([-(2**31)])
    result = vector_of(pointer(), lanes_of(count))
    return mlir.create(
        "llvm.getelementptr", [result], [address, count], rawConstantIndices=dynamic, elem_type=ir.TypeAttr.get(element)
    ).result


def _alignment(type_: ir.Type, bits: int) -> ir.Attribute:
    element = getattr(type_, "element_type", type_)
    return ir.IntegerAttr.get(integer(bits), 8 if element == pointer() else element_bytes(element))


def load(address: ir.Value, type_: ir.Type, mask: ir.Value | None = None) -> ir.Value:
    """Lanes that are masked off read as zero, and touch no memory. A vector of addresses needs a mask."""
    if mask is None:
        return mlir.create("llvm.load", [type_], [address], alignment=_alignment(type_, 64)).result
    name = "llvm.intr.masked.gather" if lanes_of(address) else "llvm.intr.masked.load"
    return mlir.create(name, [type_], [address, mask, mlir.constant(0, type_)], alignment=_alignment(type_, 32)).result


def store(value: ir.Value, address: ir.Value, mask: ir.Value | None = None) -> None:
    if mask is None:
        mlir.create("llvm.store", [], [value, address], alignment=_alignment(value.type, 64))
    else:
        name = "llvm.intr.masked.scatter" if lanes_of(address) else "llvm.intr.masked.store"
        mlir.create(name, [], [value, address, mask], alignment=_alignment(value.type, 32))


def prefetch(address: ir.Value) -> None:
    """Asks for a line to be brought to the second-level cache. It need not exist."""
    read, locality, data = (ir.IntegerAttr.get(integer(32), number) for number in (0, 2, 1))
    mlir.create("llvm.intr.prefetch", [], [address], rw=read, hint=locality, cache=data)


def load_slot(slots: ir.Value, position: Int | int, type_: ir.Type) -> ir.Value:
    """Arguments travel in 8-byte slots. A bool is 0 or 1."""
    address = advance(slots, position, integer())
    return scalars.compare("ne", load(address, integer()), 0) if type_ == integer(1) else load(address, type_)


def splat(value: ir.Value, lanes: int | None) -> ir.Value:
    return value if lanes is None or lanes_of(value) else op("vector.broadcast", value, to=vector_of(value.type, lanes))


def ramp(lanes: int, bits: int = 64) -> ir.Value:
    type_ = vector_of(integer(bits), lanes)
    values = ir.DenseElementsAttr.get([ir.IntegerAttr.get(integer(bits), i) for i in range(lanes)], type_)
    return mlir.create("arith.constant", [type_], value=values).result


def first_lanes(count: Int, lanes: int) -> ir.Value:
    """A mask of the first `count` lanes, for a count from 0 to `lanes`."""
    return scalars.compare("slt", ramp(lanes, 32), splat(op("arith.trunci", count.ir, to=integer(32)), lanes))


def shuffle(a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return mlir.create(
        "vector.shuffle", [vector_of(element_of(a), len(lanes))], [a, b], mask=mlir.integers(lanes)
    ).result


def transposed(rows: Values) -> Values:
    """A square of vectors. Each round swaps the off-diagonal blocks of one size."""
    rows, count, block = list(rows), len(rows), len(rows) // 2
    while block:
        low = [count + i - block if i & block else i for i in range(count)]
        high = [count + i if i & block else i + block for i in range(count)]
        for i in (i for i in range(count) if not i & block):
            rows[i], rows[i + block] = (shuffle(rows[i], rows[i + block], lanes) for lanes in (low, high))
        block //= 2
    return rows


def across(vectors: Values, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    """A vector whose lane `i` combines all lanes of `vectors[i]`. They number a power of two, up to their lanes."""
    span = lanes_of(vectors[0]) or 1
    # Each one holds `span` lanes. Every round halves that, and packs two vectors into one while there are two.
    while span > 1:
        pairs = list(zip(vectors[::2], vectors[1::2] or vectors, strict=True))
        count = (lanes_of(vectors[0]) or 1) * min(len(vectors), 2)
        span //= 2
        halves = [[i for i in range(count) if i // span % 2 == half] for half in (0, 1)]
        vectors = [combine(*(shuffle(a, b, half) for half in halves)) for a, b in pairs]
    return vectors[0]


def lane(vector: ir.Value, position: int) -> ir.Value:
    return mlir.create(
        "vector.extract", [element_of(vector)], [vector], static_position=mlir.integers([position])
    ).result


def add(a: ir.Value, b: ir.Value) -> ir.Value:
    return op("arith.addf" if isinstance(element_of(a), ir.FloatType) else "arith.addi", a, b)


def multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """One fused instruction where the CPU has it, and two where it does not."""
    if isinstance(element_of(a), ir.FloatType):
        return op("llvm.intr.fmuladd", a, b, c)
    return op("arith.addi", op("arith.muli", a, b), c)


def intrinsic(name: str, result: ir.Type, operands: Values) -> ir.Value:
    """Calls an LLVM intrinsic for which MLIR has no op."""
    return llvm.CallIntrinsicOp(result, name, operands, [], []).result


def stack_memory(element: ir.Type, count: int) -> ir.Value:
    """Memory that lasts for the enclosing function's call, however often this point is reached."""
    function = ir.InsertionPoint.current.block.owner
    while function.operation.name != "func.func":
        function = mlir.parent(function)
    with ir.InsertionPoint.at_block_begin(mlir.body(function)):
        size = Int(max(count, 1)).ir
    with ir.InsertionPoint.after(mlir.owner(size)):
        alignment = ir.IntegerAttr.get(integer(), 64 if count * element_bytes(element) > 256 else 8)
        return mlir.create(
            "llvm.alloca", [pointer()], [size], elem_type=ir.TypeAttr.get(element), alignment=alignment
        ).result


class Unit:
    """A module of low-level functions."""

    def __init__(self) -> None:
        self.module = ir.Module.create()
        self.names: dict[object, str] = {}

    @contextmanager
    def function(
        self, name: str, inputs: Sequence[ir.Type], public: bool = False, features: Sequence[str] = ()
    ) -> Iterator[list[ir.Value]]:
        with ir.InsertionPoint(self.module.body):
            function = mlir.new_function(name, inputs)
        if features:
            function.attributes["ss.features"] = ir.StringAttr.get(",".join(features))
        if not public:
            function.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
        with ir.InsertionPoint(mlir.body(function)):
            yield mlir.arguments(mlir.body(function))
            mlir.create("func.return")

    def once(self, key: object, stem: str, define: Callable[[str], None]) -> str:
        """The name of the function for `key`, which `define` is asked to make the first time."""
        if key not in self.names:
            self.names[key] = f"{stem}{len(self.names)}{symbol_suffix(ir.Location.current)}"
            define(self.names[key])
        return self.names[key]

    def call(self, name: str, operands: Values, results: Sequence[ir.Type] = ()) -> ir.OpView:
        return mlir.create("func.call", results, operands, callee=ir.FlatSymbolRefAttr.get(name))

    def call_libm(self, name: str, operands: Values) -> ir.Value:
        if name not in self.names:
            self.names[name] = name
            with ir.InsertionPoint(self.module.body):
                mlir.declare_function(name, ir.FunctionType.get([x.type for x in operands], [operands[0].type]))
        return self.call(name, operands, [operands[0].type]).result
