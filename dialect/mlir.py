"""Typed shorthands for making and reading IR, which every stage uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from shapescript.dialect.types import DType

# The bindings give an op in either form, and both have operands, results, regions and attributes.
AnyOp = ir.OpView | ir.Operation


def run_passes(module: ir.Module, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def print_module(module: ir.Module) -> str:
    return str(module.operation.get_asm(enable_debug_info=True, use_local_scope=True))


def create(
    name: str,
    results: Sequence[ir.Type] = (),
    operands: Sequence[ir.Value] = (),
    regions: int = 0,
    **attributes: ir.Attribute,
) -> ir.OpView:
    return ir.Operation.create(name, list(results), list(operands), attributes, regions=regions).opview


def new_function(name: str, inputs: Sequence[ir.Type], results: Sequence[ir.Type] = ()) -> ir.OpView:
    """A `func.func` with an empty body."""
    type_ = ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(results)))
    function = create("func.func", regions=1, sym_name=ir.StringAttr.get(name), function_type=type_)
    function.regions[0].blocks.append(*inputs)
    return function


def finish_function(function: ir.OpView, values: Sequence[ir.Value]) -> None:
    """Ends the body by returning `values`, whose types become the function's result types."""
    with ir.InsertionPoint(body(function)):
        create("func.return", [], values)
    type_ = ir.FunctionType.get([x.type for x in body(function).arguments], [x.type for x in values])
    function.attributes["function_type"] = ir.TypeAttr.get(type_)


def declare_function(name: str, signature: ir.FunctionType) -> ir.OpView:
    """A `func.func` that is defined elsewhere."""
    names = {"sym_name": ir.StringAttr.get(name), "sym_visibility": ir.StringAttr.get("private")}
    return create("func.func", [], [], 1, function_type=ir.TypeAttr.get(signature), **names)


def new_for(start: ir.Value, stop: ir.Value, step: ir.Value, values: Sequence[ir.Value] = ()) -> ir.OpView:
    """An `scf.for` with an empty body, which carries `values` from step to step."""
    types = [value.type for value in values]
    loop = create("scf.for", types, [start, stop, step, *values], regions=1)
    loop.regions[0].blocks.append(start.type, *types)
    return loop


def new_if(condition: ir.Value, types: Sequence[ir.Type] = (), has_else: bool = True) -> ir.OpView:
    """An `scf.if` with empty blocks."""
    branch = create("scf.if", types, [condition], regions=2)
    for region in list(branch.regions)[: 1 + has_else]:
        region.blocks.append()
    return branch


def yield_(values: Sequence[ir.Value] = ()) -> ir.OpView:
    return create("scf.yield", [], values)


def counter(loop: AnyOp) -> ir.Value:
    """The induction variable of an `scf.for`."""
    return arguments(body(loop))[0]


def upper_bound(loop: AnyOp) -> ir.Value:
    return list(loop.operands)[1]


def initial(loop: AnyOp) -> list[ir.Value]:
    """The values that the first step of an `scf.for` starts from."""
    return list(loop.operands)[3:]


def carried(loop: AnyOp) -> list[ir.Value]:
    """The block arguments through which a step of an `scf.for` takes the values of the step before."""
    return arguments(body(loop))[1:]


def yielded(block: ir.Block) -> list[ir.Value]:
    return list(terminator(block).operands)


def arguments(block: ir.Block) -> list[ir.Value]:
    return list(block.arguments)


def results(op: AnyOp) -> list[ir.Value]:
    return list(op.results)


def text(op: AnyOp, name: str) -> str:
    return ir.StringAttr(op.attributes[name]).value


def number(op: AnyOp, name: str) -> int:
    return ir.IntegerAttr(op.attributes[name]).value


def numbers(op: AnyOp, name: str) -> list[int]:
    """Reads what `integers` made."""
    return list(ir.DenseI64ArrayAttr(op.attributes[name]))


def array(attribute: ir.Attribute) -> list[ir.Attribute]:
    return list(ir.ArrayAttr(attribute))


def function_name(function: AnyOp) -> str:
    return text(function, "sym_name")


def width(type_: ir.Type) -> int:
    """The bits in an integer or a float."""
    return type_.width if isinstance(type_, ir.FloatType) else ir.IntegerType(type_).width


def current_location() -> ir.Location:
    location = ir.Location.current
    assert location is not None, "IR is built inside `context.session`"
    return location


def positions(location: ir.Location) -> list[tuple[str, int, int]]:
    """The file, the line and the column of an op, and then those of each call that it was inlined through."""
    if isinstance(location, ir.CallSiteLoc):
        return [*positions(location.callee), *positions(location.caller)]
    if isinstance(location, ir.FileLineColLoc):
        return [(location.filename, location.start_line, location.start_col)]
    return []


def element_type(dtype: DType) -> ir.Type:
    """Integers are signless, as `arith` wants: the choice of op carries the sign."""
    if dtype.is_float:
        floats = {DType.F64: ir.F64Type.get, DType.F32: ir.F32Type.get, DType.F16: ir.F16Type.get}
        return floats.get(dtype, ir.BF16Type.get)()
    return ir.IntegerType.get_signless(1 if dtype is DType.BOOL else 8 * dtype.bytes)


def constant(value: float, type_: ir.Type) -> ir.Value:
    """A scalar constant, or a vector of one value. An integer wraps to fit."""
    element = type_.element_type if isinstance(type_, ir.VectorType) else type_
    attribute: ir.Attribute
    if isinstance(element, ir.FloatType):
        attribute = ir.FloatAttr.get(element, float(value))
    else:
        half = 2 ** (63 if isinstance(element, ir.IndexType) else width(element) - 1)
        attribute = ir.IntegerAttr.get(element, (int(value) + half) % (2 * half) - half)
    if element != type_:
        attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
    return create("arith.constant", [type_], value=attribute).result


def integers(values: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(list(values))


def defining_op(value: ir.Value) -> ir.OpView | None:
    return None if isinstance(value.owner, ir.Block) else value.owner


def owner(value: ir.Value) -> ir.OpView:
    """The op that gives a result, or the op whose block takes an argument."""
    maker = value.owner
    return maker.owner if isinstance(maker, ir.Block) else maker


def parent(op: AnyOp) -> ir.OpView:
    outer = op.operation.parent
    assert outer is not None, f"{op.operation.name} lies in no other op"
    return outer.opview


def ancestor_in(block: ir.Block, op: ir.OpView) -> ir.OpView:
    """The op of `block` that is, or that holds, `op`."""
    while op.operation.block != block:
        op = parent(op)
    return op


def defined_by(value: ir.Value, *names: str) -> ir.OpView | None:
    op = defining_op(value)
    return op if op is not None and op.name in names else None


def constant_value(value: ir.Value) -> Any:
    """The number behind a scalar `arith.constant`, or None."""
    op = defined_by(value, "arith.constant")
    attribute = None if op is None else op.attributes["value"]
    return attribute.value if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr | ir.BoolAttr) else None


def body(op: AnyOp, region: int = 0) -> ir.Block:
    block: ir.Block = op.regions[region].blocks[0]
    return block


def terminator(block: ir.Block) -> ir.OpView:
    return block.operations[len(block.operations) - 1]


def blocks(op: AnyOp) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def walk(op: AnyOp) -> Iterator[ir.OpView]:
    """The op and everything inside it, in program order."""
    yield op if isinstance(op, ir.OpView) else op.opview
    for block in blocks(op):
        for inner in list(block.operations):
            yield from walk(inner)


def reads(op: ir.OpView) -> set[ir.Value]:
    """The operands of an op, and of all those inside it."""
    return {operand for inner in walk(op) for operand in inner.operands}


def users(value: ir.Value) -> list[ir.OpView]:
    return [use.owner for use in value.uses]


def comes_after(inner: ir.OpView, op: ir.OpView) -> bool:
    """Whether an op is, or lies inside, one that follows `op` in its block."""
    return op.operation.is_before_in_block(ancestor_in(op.operation.block, inner))


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def has_effects(op: AnyOp) -> bool:
    """Ops that can fail or that write to an argument carry the `effects` attribute."""
    return any("effects" in inner.attributes for inner in walk(op))


def erase_dead_ops(block: ir.Block) -> None:
    """Upstream's canonicaliser would do this too, along with rewrites that later stages don't read."""
    for op in reversed(list(block.operations)[:-1]):
        if not any(is_used(result) for result in op.results) and not has_effects(op):
            op.erase()
        else:
            for inner in blocks(op):
                erase_dead_ops(inner)


def functions(module: ir.Module) -> list[ir.OpView]:
    """The functions that have a body."""
    return [op for op in module.body.operations if op.operation.name == "func.func" and blocks(op)]


def clean(module: ir.Module) -> None:
    """Merges repeated ops and erases unused ones."""
    run_passes(module, "cse")
    for function in functions(module):
        erase_dead_ops(body(function))
