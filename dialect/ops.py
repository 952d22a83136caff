"""The ops of the `ss` dialect, each with its verifier.

Tensors are values. Sizes in types are written over symbols, each of which an `ss.symbol` op ties to
an SSA `index`. An op that makes an axis takes the axis's size as an operand too, so that no
rewrite can move it above the point where that size exists.
"""

# The bindings read the annotations when a class is made, so they must not be postponed.
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext

from shapescript.dialect import affine, mlir, sizes
from shapescript.dialect.attributes import to_attribute
from shapescript.dialect.lines import Line
from shapescript.dialect.scalars import FUNCTIONS, REDUCTIONS
from shapescript.dialect.types import DTYPES, Axis, DType, Kind, ScalarType, TensorType

MAX_OPERANDS = 32
# The last operands of these ops are the sizes of their result's axes.
END_IN_SHAPE = ("ss.argument", "ss.receive", "ss.broadcast", "ss.iota", "ss.cast", "ss.slice", "ss.window")
Numbers = Any  # a `DenseI64ArrayAttr`, which the bindings cannot name in a constraint


class SS(ext.Dialect, name="ss"):
    pass


class Op(ext.Operation, dialect=SS):
    """The base of the dialect's ops."""


class Tensor(ext.Type, dialect=SS, name="tensor"):
    """`!ss.tensor<"f32", ["b", "D=32"], "Unit">`: the dtype, each axis, and the domain if any."""

    dtype: ir.StringAttr
    axes: ir.ArrayAttr
    domain: ir.StringAttr


def to_mlir(type_: TensorType | ScalarType) -> ir.Type:
    if isinstance(type_, ScalarType):
        return mlir.element_type(type_.dtype)
    axes = [f"{a.name}={a.size}" if a.name and a.name != str(a.size) else str(a.size) for a in type_.axes]
    return tensor_of(str(type_.dtype), axes, str(type_.domain or ""))


def tensor_of(dtype: str, axes: Sequence[str], domain: str) -> ir.Type:
    make: Callable[..., ir.Type] = Tensor.get
    return make(to_attribute(dtype), to_attribute(axes), to_attribute(domain))


@functools.lru_cache(maxsize=4096)
def from_mlir(type_: ir.Type) -> TensorType | ScalarType:
    """The type that `to_mlir` wrote, less its domain: the checker has already used that."""
    if not isinstance(type_, Tensor):
        return ScalarType({"f64": Kind.FLOAT, "i1": Kind.BOOL}.get(str(type_), Kind.INT))
    axes = [ir.StringAttr(axis).value.rpartition("=") for axis in ir.ArrayAttr(type_.axes)]
    dtype = DTYPES[ir.StringAttr(type_.dtype).value]
    return TensorType(
        dtype, tuple(Axis(sizes.parse(size), name or (size if size.isidentifier() else None)) for name, _, size in axes)
    )


def tensor_type(value: ir.Value) -> TensorType:
    type_ = from_mlir(value.type)
    if not isinstance(type_, TensorType):
        raise ValueError(f"expected a tensor, got {type_}")
    return type_


def runs(items: Sequence[Any], lengths: Sequence[int]) -> list[list[Any]]:
    """Cuts `items` into consecutive runs of the given lengths."""
    rest = iter(items)
    return [[next(rest) for _ in range(length)] for length in lengths]


def verifier(problem: Callable[[Any], str | None]) -> Any:
    """Makes a verifier from a function that says what is wrong with an op."""

    def verify(op: ir.OpView) -> bool:
        try:
            message = problem(op)
        except (ValueError, LookupError, SyntaxError, StopIteration) as error:
            message = f"is malformed: {error}"
        if message:
            op.location.emit_error(f"{op.name} {message}")
        return not message

    return staticmethod(verify)


def _broadcast_problem(operands: Sequence[ir.Value], result: TensorType) -> str | None:
    for operand in operands:
        type_ = from_mlir(operand.type)
        if isinstance(type_, TensorType) and (
            type_.rank != result.rank or any(a not in (b, 1) for a, b in zip(type_.shape, result.shape, strict=True))
        ):
            return f"cannot broadcast {list(type_.shape)} to {list(result.shape)}"
    return None


def _shape_problem(op: ir.OpView, shape: Sequence[sizes.Size]) -> str | None:
    found = tensor_type(op.result).shape
    return None if tuple(shape) == found else f"should give {list(shape)}, not {list(found)}"


class Variadic(Op):
    """The base of ops whose operands differ in type, which one variadic operand cannot."""

    __annotations__ = {f"operand{i}": ext.Operand[Any] | None for i in range(MAX_OPERANDS)}


class SymbolOp(Op, name="symbol"):
    """Gives a run-time size the name that types know it by."""

    symbol: ir.StringAttr
    value: ext.Operand[Any]
    size: ext.Result[ir.IndexType]


class SizeOp(Op, name="size", traits=[ext.Pure]):
    """The value of a size expression. The operands are the symbols in it."""

    expression: ir.StringAttr
    symbols: Sequence[ext.Operand[ir.IndexType]]
    size: ext.Result[ir.IndexType]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        count = len(sizes.parse(mlir.text(op, "expression")).symbols())
        return None if count == len(op.operands) else f"needs {count} symbols"


class ArgumentOp(Op, name="argument", traits=[ext.Pure]):
    """A leaf of the call's arguments. Structs and lists lie flat, so a list is indexed by `slot`.

    A `leaf` attribute says which leaf of the parameters' types it is, and where in the lists around it.
    """

    slot: ext.Operand[ir.IndexType]
    sizes: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Any]


class MapOp(Variadic, name="map", traits=[ext.Pure]):
    """A scalar function on each element. Scalars and axes of size 1 broadcast."""

    function: ir.StringAttr
    value: ext.Result[Any]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        function, result = FUNCTIONS[mlir.text(op, "function")], from_mlir(op.result.type)
        if len(op.operands) != function.arity:
            return f"needs {function.arity} operands"
        tensors = [t for t in (from_mlir(v.type) for v in op.operands) if isinstance(t, TensorType)]
        if isinstance(result, ScalarType):
            return "gives a scalar from tensors" if tensors else None
        return _broadcast_problem(op.operands, result)


class BroadcastOp(Op, name="broadcast", traits=[ext.Pure]):
    """Repeats a scalar, or a tensor along its axes of size 1."""

    source: ext.Operand[Any]
    sizes: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        return _broadcast_problem(op.operands[:1], tensor_type(op.result))


class IotaOp(Op, name="iota", traits=[ext.Pure]):
    """0, 1, 2 and so on."""

    size: ext.Operand[ir.IndexType]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        result = tensor_type(op.result)
        return None if (result.dtype, result.rank) == (DType.I64, 1) else "gives one axis of i64"


class ReduceOp(Op, name="reduce", traits=[ext.Pure]):
    """Combines the elements along `axes`, which stay, with size 1."""

    function: ir.StringAttr
    axes: Numbers
    source: ext.Operand[Tensor]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        if mlir.text(op, "function") not in REDUCTIONS:
            return f"has no function {mlir.text(op, 'function')}"
        axes, shape = mlir.numbers(op, "axes"), tensor_type(op.operands[0]).shape
        return _shape_problem(op, [sizes.ONE if i in axes else size for i, size in enumerate(shape)])


class ContractOp(Op, name="contract", traits=[ext.Pure]):
    """An einsum of two tensors. Result axis `i` has label `i`; greater labels are summed."""

    left_labels: Numbers
    right_labels: Numbers
    left: ext.Operand[Tensor]
    right: ext.Operand[Tensor]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        extents: dict[int, sizes.Size] = {}
        for operand, name in zip(op.operands, ("left_labels", "right_labels"), strict=True):
            for label, size in zip(mlir.numbers(op, name), tensor_type(operand).shape, strict=True):
                if extents.setdefault(label, size) != size:
                    return f"pairs an axis of {extents[label]} with one of {size}"
        return _shape_problem(op, [extents[i] for i in range(tensor_type(op.result).rank)])


class RearrangeOp(Op, name="rearrange", traits=[ext.Pure]):
    """Splits axis `i` into `splits[i]` factors, puts them in `order`, and joins runs of `merges[j]`."""

    splits: Numbers
    order: Numbers
    merges: Numbers
    source: ext.Operand[Tensor]
    factors: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        factors, order = [size_of(v) for v in op.operands[1:]], mlir.numbers(op, "order")
        if sorted(order) != list(range(len(factors))):
            return "must use each factor once"
        split = tuple(sizes.product(run) for run in runs(factors, mlir.numbers(op, "splits")))
        if split != tensor_type(op.operands[0]).shape:
            return f"has factors that give {list(split)}"
        return _shape_problem(
            op, [sizes.product(r) for r in runs([factors[i] for i in order], mlir.numbers(op, "merges"))]
        )


class SliceOp(Op, name="slice", traits=[ext.Pure]):
    """A strided part of a tensor. `bounds` holds each axis's start, then each axis's length."""

    steps: Numbers
    source: ext.Operand[Tensor]
    bounds: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        return _shape_problem(op, [size_of(v) for v in op.operands[1 + tensor_type(op.operands[0]).rank :]])


class WindowOp(Op, name="window", traits=[ext.Pure]):
    """Reads `source` at the places that an affine `map` gives for each position in the result.

    Sliding windows, padding, flips and diagonals are all of this kind. `sizes` holds the map's symbols, and then the
    result's shape. If `padded`, a place outside the source reads as zero; otherwise there is no such place.
    """

    map: ir.AffineMapAttr
    padded: ir.IntegerAttr
    source: ext.Operand[Tensor]
    sizes: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        map_, source, result = op.attributes["map"].value, tensor_type(op.operands[0]), tensor_type(op.result)
        if (map_.n_dims, len(lines_of(op))) != (result.rank, source.rank):
            return "needs a map from the result's axes to the source's"
        return _shape_problem(op, [size_of(v) for v in op.operands[1 + map_.n_symbols :]])


class UpdateOp(Op, name="update", traits=[ext.Pure]):
    """`target`, with a strided part replaced by `source`."""

    steps: Numbers
    target: ext.Operand[Tensor]
    source: ext.Operand[Tensor]
    starts: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        target, source = (tensor_type(v) for v in op.operands[:2])
        if (source.dtype, source.rank) != (target.dtype, target.rank):
            return "needs a source of the target's dtype and rank"
        return _shape_problem(op, target.shape)


class GatherOp(Variadic, name="gather", traits=[ext.Pure]):
    """Reads operand 0 at computed places.

    Source axis `i` follows result axis `follows[i]`, or the next index operand where that is -1.
    If `padded`, a place outside the source reads as zero; otherwise there is no such place.
    """

    follows: Numbers
    padded: ir.IntegerAttr
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        follows = mlir.numbers(op, "follows")
        if len(follows) != tensor_type(op.operands[0]).rank or follows.count(-1) != len(op.operands) - 1:
            return "needs a result axis or an index for each source axis"
        return _broadcast_problem(op.operands[1:], tensor_type(op.result))


class ScatterOp(Op, name="scatter", traits=[ext.Pure]):
    """`target [n d]`, with each of `rows [k d]` combined, in a fixed order, into the row that `ids [k]` names, if any.

    `function` is "add", "max" or "replace", under which the last of equal ids wins. "max" has no derivative.
    """

    function: ir.StringAttr
    target: ext.Operand[Tensor]
    ids: ext.Operand[Tensor]
    rows: ext.Operand[Tensor]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        if mlir.text(op, "function") not in ("add", "max", "replace"):
            return f"has no function {mlir.text(op, 'function')}"
        target, ids, rows = (tensor_type(v).shape for v in op.operands)
        return _shape_problem(op, target) if rows == (*ids, target[1]) else "needs one row for each id"


class ScanOp(Op, name="scan", traits=[ext.Pure]):
    """Running totals along the middle one of three axes. `function` is "add", or "mul" or "max", which have no derivative.

    On a GPU the operand and the result may be narrower than the dtype of the totals, which `working` then names.
    """

    function: ir.StringAttr
    source: ext.Operand[Tensor]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        if mlir.text(op, "function") not in ("add", "mul", "max"):
            return f"has no function {mlir.text(op, 'function')}"
        source = tensor_type(op.operands[0])
        return _shape_problem(op, source.shape) if source.rank == 3 else "needs three axes"


class SortOp(Op, name="sort", traits=[ext.Pure]):
    """For each row of i32 or i64 keys, the positions that put it in rising order. Ties keep their order.

    The positions have the keys' dtype, which only on a GPU may be i32. Only the first `needed` of them are defined.
    """

    keys: ext.Operand[Tensor]
    needed: ext.Operand[ir.IndexType]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        keys = tensor_type(op.operands[0])
        if keys.dtype not in (DType.I32, DType.I64) or keys.rank != 2:
            return "needs rows of i64 or of i32"
        return _shape_problem(op, keys.shape) if tensor_type(op.result).dtype is keys.dtype else "must keep the dtype"


class CompactOp(Op, name="compact"):
    """The positions at which a mask is true, and how many there are: the source of every `?k`."""

    symbol: ir.StringAttr
    mask: ext.Operand[Tensor]
    count: ext.Result[ir.IndexType]
    positions: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        mask = tensor_type(op.operands[0])
        return None if (mask.dtype, mask.rank) == (DType.BOOL, 1) else "needs one axis of bool"


class CoordinateOp(Op, name="coordinate", traits=[ext.Pure]):
    """Where along one axis each of `positions` lies, which count through `shape` in row-major order."""

    axis: ir.IntegerAttr
    positions: ext.Operand[Tensor]
    shape: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        has_axis = 0 <= mlir.number(op, "axis") < len(op.operands) - 1
        return _shape_problem(op, tensor_type(op.operands[0]).shape) if has_axis else "has no such axis"


class CastOp(Op, name="cast"):
    """The same tensor under sizes that were proved equal to its own, or that a claim has checked."""

    source: ext.Operand[Tensor]
    sizes: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        source, result = tensor_type(op.operands[0]), tensor_type(op.result)
        return None if (source.dtype, source.rank) == (result.dtype, result.rank) else "must keep the dtype and rank"


class ClaimOp(Variadic, name="claim"):
    """Fails the call unless operand 0 is true. The other operands go into the message of `site`.

    Operands are scalars, or rank-0 tensors, for which a GPU is not waited for.
    """

    site: ir.StringAttr

    @verifier
    def verify_invariants(op: Any) -> str | None:
        if "effects" not in op.attributes:
            return "must be marked as having effects"
        return None if from_mlir(op.operands[0].type).dtype is DType.BOOL else "needs a condition"


class RangeCheckOp(Variadic, name="range_check"):
    """If operand 0 is true, fails the call unless each element of operand 1 is `above` operand 2 and `below` operand 3.

    The message of `site` gets the least and the greatest element, and then the other operands.
    With `step_axes`, that many of the first axes are a comprehension's steps, and the message is about the first step
    that fails. With `joins` it has the steps of the check before it, and comes first if it fails at an earlier one.
    """

    site: ir.StringAttr
    above: ir.StringAttr
    below: ir.StringAttr

    @verifier
    def verify_invariants(op: Any) -> str | None:
        wide = DType.F64 if tensor_type(op.operands[1]).dtype.is_float else DType.I64
        return (
            None if all(op.operands[i].type == mlir.element_type(wide) for i in (2, 3)) else f"needs bounds of {wide}"
        )


class ReadOp(Op, name="read", traits=[ext.Pure]):
    """The scalar in a rank-0 bool, i64 or f64 tensor. This waits for the device."""

    source: ext.Operand[Tensor]
    value: ext.Result[Any]


class StoreOp(Op, name="store"):
    """Makes `source` the new content of the `mut` argument `target`."""

    source: ext.Operand[Tensor]
    target: ext.Operand[Tensor]

    @verifier
    def verify_invariants(op: Any) -> str | None:
        source, target = (tensor_type(v) for v in op.operands)
        return None if (source.dtype, source.shape) == (target.dtype, target.shape) else "must keep the type"


class ExternOp(Variadic, name="extern"):
    """Calls the Python function that `callee` describes. `ss.receive` takes what it returns."""

    callee: ir.StringAttr


class ReportOp(Variadic, name="report"):
    """Shows its operands to the runtime, which prints them or looks for a NaN, as `described` says."""

    described: ir.StringAttr


class ReceiveOp(Op, name="receive"):
    """The next value that the last `ss.extern` or `ss.report` returned: its fresh sizes first, then its results."""

    sizes: Sequence[ext.Operand[ir.IndexType]]
    value: ext.Result[Any]


def mapped(value: ir.Value, function: str) -> ir.OpView | None:
    """The `ss.map` that gives a value, if it applies this function."""
    op = mlir.defined_by(value, "ss.map")
    return op if op is not None and mlir.text(op, "function") == function else None


def symbol_of(op: ir.OpView) -> sizes.Symbol:
    """The symbol that an `ss.symbol` or an `ss.compact` defines."""
    return sizes.Symbol(mlir.text(op, "symbol"))


def size_of(value: ir.Value) -> sizes.Size:
    """The size that an `ss.size` op gives."""
    return sizes.parse(mlir.text(mlir.owner(value), "expression"))


def pattern_of(op: ir.OpView) -> tuple[list[list[int]], list[list[int]], dict[int, sizes.Size]]:
    """An `ss.rearrange` as `Value.rearrange` takes it: the labels of each axis before and after, and their sizes."""
    factors = dict(enumerate(size_of(value) for value in op.operands[1:]))
    return (
        runs(list(factors), mlir.numbers(op, "splits")),
        runs(mlir.numbers(op, "order"), mlir.numbers(op, "merges")),
        factors,
    )


def lines_of(op: ir.OpView) -> list[Line]:
    """The place that an `ss.window` or an `ss.slice` reads along each axis of its source."""
    given = [size_of(value) for value in op.operands[1:]]
    if op.name == "ss.slice":
        return [Line.along(i, given[i], step) for i, step in enumerate(mlir.numbers(op, "steps"))]
    return affine.from_map(op.attributes["map"], given)


def line_of(index: ir.Value) -> Line | None:
    """An integer or an index tensor as a line, if it is made only of ranges and sizes, by sums and products."""

    @functools.cache
    def read(value: ir.Value) -> Line | None:
        return _line_of(value, read)

    return read(index)


def _line_of(index: ir.Value, read: Callable[[ir.Value], Line | None]) -> Line | None:
    op = mlir.defining_op(index)
    if op is None or from_mlir(index.type).dtype is not DType.I64:
        return None
    match mlir.text(op, "function") if op.name == "ss.map" else op.name:
        case "arith.constant":
            return Line(sizes.Size.of(mlir.constant_value(index)))
        case "ss.size":
            return Line(size_of(index))
        case "ss.iota":
            return Line(sizes.ZERO) if tensor_type(index).shape[0] == 1 else Line.along(0)
        case "ss.cast" | "ss.broadcast":
            return read(op.operands[0])
        case "neg" if line := read(op.operands[0]):
            return line * -1
        case "ss.rearrange" if line := read(op.operands[0]):
            source, result, _ = pattern_of(op)
            is_whole = all(source[axis] in result for axis in line.steps)
            return line.moved(lambda axis: result.index(source[axis])) if is_whole else None
        case "add" | "sub" | "mul" as name if (a := read(op.operands[0])) and (b := read(op.operands[1])):
            return a.times(b) if name == "mul" else a + b * (1 if name == "add" else -1)
    return None
