"""Emits scalar ops on many lanes at once.

A value that is the same in every lane stays a scalar, and an integer that rises evenly across the
lanes stays a scalar and a step. So a gather at `i + k` is seen to be one contiguous load.
Narrow floats are held as their bits, and `index` as i64.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir
from torch_mlir.dialects import arith

from shapescript.dialect import mlir
from shapescript.dialect.scalars import compare, op, select
from shapescript.lowering.native import code, vector_math, wide_math
from shapescript.lowering.native.code import Int, Unit, integer, lanes_of, vector_of
from shapescript.lowering.native.positions import compare_positions
from shapescript.lowering.native.target import Cpu

_IN_LIBMVEC = ("exp", "log", "sin", "cos", "pow")  # Only glibc 2.35 and later has the others.
_CODES = 16
_TAKE_FIELDS = ("arith.andi", "arith.shrui", "arith.select")
_GENTLE = ("arith.minsi", "arith.maxsi", "arith.index_cast")  # They bring no two lanes further apart.
SHUFFLED_STRIDES = (2, 3, 4)  # Elements this far apart are loaded in whole registers.
_IN_HARDWARE = ("math.sqrt", "math.absf", "math.floor", "math.ceil", "math.roundeven")


def held_type(type_: ir.Type) -> ir.Type:
    if isinstance(type_, ir.F16Type | ir.BF16Type):
        return integer(16)
    if isinstance(type_, ir.IntegerType):
        return integer(type_.width)
    return integer() if isinstance(type_, ir.IndexType) else type_


def memory_type(type_: ir.Type) -> ir.Type:
    return integer(8) if type_ == integer(1) else held_type(type_)


def extend(value: ir.Value, type_: ir.Type, bits: int) -> ir.Value:
    """Widens integers. They are signed unless `type_` says otherwise."""
    name = "arith.extui" if ir.IntegerType(type_).is_unsigned else "arith.extsi"
    return op(name, value, to=vector_of(integer(bits), lanes_of(value)))


def calls_libm(inner: ir.OpView) -> bool:
    """Whether an op is always a call for each lane."""
    is_function = inner.name.startswith("math.") and inner.name not in (*_IN_HARDWARE, *wide_math.F64_FUNCTIONS)
    return bool(inner.name == "arith.remf" or (is_function and not isinstance(inner.result.type, ir.F32Type)))


def extreme(function: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """The greater or lesser float, or NaN if either is. `arith.maximumf` also orders the zeros, at twice the cost."""
    chosen = select(compare("ogt" if function == "max" else "olt", b, a), b, a)
    return select(compare("uno", b, b), b, chosen)


@dataclass(frozen=True)
class Spread:
    """A value in every lane: a vector, or a scalar for the first lane and a `step` to each next one."""

    value: ir.Value
    step: int = 0
    # If the vector is a function of a 4-bit code and of uniform values: the codes, and its value for each code.
    lookup: tuple[ir.Value, ir.Value] | None = None
    # The first and the last lane as scalars, if those tell about the rest: of integers that differ by at most 1 from
    # lane to lane, or of bools that are true in one run.
    ends: tuple[ir.Value, ir.Value] | None = None
    # If the vector is a field of narrow integers: the same field, taken after they were extended with zeros to 32 bits.
    extended: ir.Value | None = None

    @property
    def is_uniform(self) -> bool:
        return not self.step and lanes_of(self.value) is None


@dataclass(frozen=True)
class Memory:
    address: ir.Value
    strides: Sequence[Int]


@dataclass(frozen=True)
class Lanes:
    """`count` lanes, or None for plain scalars. Lanes that are off in `mask` touch no memory."""

    unit: Unit
    cpu: Cpu
    count: int | None = None
    mask: ir.Value | None = None
    live: int | None = None  # the number of first lanes that the mask leaves on, if that is known

    def vector(self, x: Spread) -> ir.Value:
        value = code.splat(x.value, self.count)
        if x.step and self.count:
            return op("arith.addi", value, op("arith.muli", code.ramp(self.count), mlir.constant(x.step, value.type)))
        return value

    def _addresses(self, address: ir.Value, stride: Int, element: ir.Type) -> tuple[ir.Value, ir.Value | None]:
        if stride.known == 1 or self.count is None:
            return address, self.mask
        offsets = op("arith.muli", code.ramp(self.count), code.splat(stride.ir, self.count))
        return code.advance(address, offsets, element), self._full_mask()

    def _full_mask(self) -> ir.Value:
        return mlir.constant(1, vector_of(integer(1), self.count)) if self.mask is None else self.mask

    def load(self, address: ir.Value, stride: Int, type_: ir.Type) -> Spread:
        """Reads the lanes' elements, which are `stride` apart. The first lane must be on."""
        element = memory_type(type_)
        if stride.known == 0:
            return Spread(_from_memory(code.load(address, element), type_))
        if stride.known == -1 and self.count and self.mask is None:
            line = code.load(code.advance(address, 1 - self.count, element), vector_of(element, self.count))
            return Spread(_from_memory(code.shuffle(line, line, range(self.count)[::-1]), type_))
        if stride.known in SHUFFLED_STRIDES and (self.count or 0) >= stride.known:
            return Spread(_from_memory(self._shuffled_out(address, element, stride.known), type_))
        address, mask = self._addresses(address, stride, element)
        return Spread(_from_memory(code.load(address, vector_of(element, self.count), mask), type_))

    def _shuffled_out(self, address: ir.Value, element: ir.Type, stride: int) -> ir.Value:
        """A few loads and shuffles are far quicker than a gather. The last load ends at the last element that is needed."""
        count = self.count
        assert count
        found = mlir.constant(0, vector_of(element, count))
        for start in (*range(0, (stride - 1) * count, count), (stride - 1) * (count - 1)):
            lanes = [(start + i) // stride if (start + i) % stride == 0 else count for i in range(count)]
            mask = None if self.mask is None else code.shuffle(self.mask, mlir.constant(0, self.mask.type), lanes)
            part = code.load(code.advance(address, start, element), found.type, mask)
            found = code.shuffle(found, part, [count + lanes.index(i) if i in lanes else i for i in range(count)])
        return found

    def store(self, value: ir.Value, address: ir.Value, stride: Int) -> None:
        if code.element_of(value) == integer(1):
            value = op("arith.extui", value, to=vector_of(integer(8), self.count))
        element = code.element_of(value)
        if self.count and self.mask is None and stride.known != 1 and not self.cpu.has_masks:
            for i in range(self.count):
                code.store(code.lane(value, i), code.advance(address, stride * i, element))
        elif self.live and stride.known == 1 and not self.cpu.has_masks:  # in two parts that overlap
            part = 1 << self.live.bit_length() - 1
            for start in sorted({0, self.live - part}):
                code.store(
                    code.shuffle(value, value, range(start, start + part)), code.advance(address, start, element)
                )
        else:
            code.store(value, *self._addresses(address, stride, element))

    def gather(self, memory: Memory, place: Sequence[Spread], type_: ir.Type, guard: Spread | None) -> Spread:
        """Away from a tensor's edges, a padded or a reflected read is a plain load."""
        if not place or any(lanes_of(at.value) for at in place[:-1]):
            return self._gather(memory, place, type_, guard)
        if guard is None and (ends := place[-1].ends):
            is_plain = compare("eq", op("arith.subi", ends[1], ends[0]), (self.count or 0) - 1)
            plain = [*place[:-1], Spread(ends[0], 1)]
        elif guard and guard.ends and not lanes_of(place[-1].value) and not self.cpu.has_masks:
            is_plain, plain = op("arith.andi", *guard.ends), list(place)
        else:
            return self._gather(memory, place, type_, guard)
        branch = mlir.new_if(is_plain, [vector_of(held_type(type_), self.count)])
        for block, (at, test) in zip(mlir.blocks(branch), ((plain, None), (place, guard)), strict=True):
            with ir.InsertionPoint(block):
                mlir.yield_([self.vector(self._gather(memory, at, type_, test))])
        return Spread(branch.result)

    def _gather(self, memory: Memory, place: Sequence[Spread], type_: ir.Type, guard: Spread | None) -> Spread:
        element = memory_type(type_)
        start, stride, scattered = Int(0), Int(0), []
        for at, step in zip(place, memory.strides, strict=True):
            if lanes_of(at.value):
                scattered.append(op("arith.muli", at.value, code.splat(step.ir, self.count)))
            else:
                start, stride = start + Int(at.value) * step, stride + step * at.step
        address = code.advance(memory.address, start, element)
        if not scattered and (guard is None or guard.is_uniform):
            lanes = None if stride.known == 0 else self.count
            if guard is None:
                return self.load(address, stride, type_)
            zero = mlir.constant(0, vector_of(held_type(type_), lanes))
            return Spread(code.choose(guard.value, lambda: [self.load(address, stride, type_).value], [zero])[0])
        assert self.count is not None
        mask = self._full_mask() if guard is None else op("arith.andi", self._full_mask(), self.vector(guard))
        if not scattered and stride.known in SHUFFLED_STRIDES:
            return replace(self, mask=mask).load(address, stride, type_)
        if scattered or stride.known != 1:
            offsets = op("arith.muli", code.ramp(self.count), code.splat(stride.ir, self.count))
            for part in scattered:
                offsets = op("arith.addi", offsets, part)
            address = code.advance(address, offsets, element)
        return Spread(_from_memory(code.load(address, vector_of(element, self.count), mask), type_))

    def constant(self, value: ir.Value) -> Spread:
        number, type_ = mlir.constant_value(value), value.type
        if isinstance(type_, ir.F16Type | ir.BF16Type):
            number = int.from_bytes(struct.pack("<e" if isinstance(type_, ir.F16Type) else "<f", number)[-2:], "little")
        return Spread(mlir.constant(number, held_type(type_)))

    def widen(self, value: ir.Value, type_: ir.Type) -> ir.Value:
        if isinstance(type_, ir.IntegerType):
            return extend(value, type_, 32)
        return vector_math.widen(value, type_, self.cpu.converts_f16)

    def _step(self, inner: ir.OpView, operands: Sequence[Spread]) -> int | None:
        """The result's step, if it too is a scalar and a step."""
        if any(lanes_of(x.value) for x in operands):
            return None
        steps = [x.step for x in operands]
        if not any(steps) or inner.name == "arith.index_cast":
            return max(steps, key=abs)
        if inner.name in ("arith.addi", "arith.subi"):
            return steps[0] + (steps[1] if inner.name == "arith.addi" else -steps[1])
        factors = [mlir.constant_value(x.value) for x in operands]
        if (
            inner.name == "arith.muli"
            and (factor := factors[1] if steps[0] else factors[0]) is not None
            and not all(steps)
        ):
            return int(factor) * sum(steps) if abs(factor * sum(steps)) < 2**31 else None
        return None

    def apply(self, inner: ir.OpView, operands: Sequence[Spread]) -> Spread:
        """Emits one `arith` or `math` op."""
        if inner.name == "arith.constant":
            return self.constant(inner.result)
        step = self._step(inner, operands)
        if step is None and inner.name == "arith.cmpi" and self.count and not any(lanes_of(x.value) for x in operands):
            a, b = operands
            if (found := compare_positions(inner, a.value, b.value, a.step - b.step, self.count)) is not None:
                return Spread(found, ends=self._ends(inner, operands))
        if inner.name == "arith.uitofp" and operands[0].extended is not None:
            return Spread(op("arith.sitofp", operands[0].extended, to=vector_of(inner.result.type, self.count)))
        values = [self.vector(x) if step is None else x.value for x in operands]
        result = self._emit(inner, values, self.count if step is None else None)
        if step is None and self.cpu.looks_up_floats and (lookup := self._table(inner, operands)):
            is_f32 = isinstance(inner.result.type, ir.F32Type)
            return Spread(self._looked_up(*lookup) if is_f32 else result, lookup=lookup)
        if step is not None:
            return Spread(result, step)
        return Spread(result, ends=self._ends(inner, operands), extended=self._extended(inner, operands))

    def _extended(self, inner: ir.OpView, operands: Sequence[Spread]) -> ir.Value | None:
        """The fields of a byte can share its extension, which costs more than a shift, and x86 has no shift for bytes."""
        if inner.name not in _TAKE_FIELDS or inner.result.type not in (integer(8), integer(16)):
            return None

        def extended(x: Spread) -> ir.Value:
            if x.extended is not None:
                return x.extended
            if code.element_of(x.value) == integer(1):  # the condition of a select
                return x.value
            return op("arith.extui", self.vector(x), to=vector_of(integer(32), self.count))

        return mlir.create(inner.name, [vector_of(integer(32), self.count)], list(map(extended, operands)), 0).result

    def _ends(self, inner: ir.OpView, operands: Sequence[Spread]) -> tuple[ir.Value, ir.Value] | None:
        varying = [x for x in operands if not x.is_uniform]
        if inner.name == "arith.cmpi":  # whether a place is inside a size
            keeps = mlir.number(inner, "predicate") == arith.CmpIPredicate.ult and not lanes_of(operands[0].value)
        elif inner.name == "arith.andi":
            keeps = inner.result.type == integer(1)
        else:
            keeps = inner.name in _GENTLE or (inner.name in ("arith.addi", "arith.subi") and len(varying) == 1)
        if not keeps or not self.count or not all(x.ends or abs(x.step) == 1 for x in varying):
            return None
        span = self.count - 1
        pairs = (x.ends or (x.value, (Int(x.value) + x.step * span).ir if x.step else x.value) for x in operands)
        first, last = (self._emit(inner, values, None) for values in zip(*pairs, strict=True))
        return first, last

    def _table(self, inner: ir.OpView, operands: Sequence[Spread]) -> tuple[ir.Value, ir.Value] | None:
        """Widening a 4-bit weight takes several ops. Done once on all 16 codes, they leave one permutation for each register."""
        varying = [x for x in operands if not x.is_uniform]
        if len(varying) != 1 or varying[0].step or self.count != _CODES or not inner.name.startswith("arith."):
            return None
        if inner.name == "arith.andi" and _CODES - 1 in map(_literal, inner.operands):
            return (varying[0].value, code.ramp(_CODES, 8)) if inner.result.type == integer(8) else None
        if varying[0].lookup is None or inner.name.startswith(("arith.div", "arith.rem", "arith.floordiv")):
            return None
        codes, table = varying[0].lookup
        return codes, self._emit(inner, [self.vector(x) if x.is_uniform else table for x in operands], _CODES)

    def _looked_up(self, codes: ir.Value, table: ir.Value) -> ir.Value:
        """The instruction ignores all but the low 4 bits."""
        places = op("arith.extui", codes, to=vector_of(integer(32), _CODES))
        return code.intrinsic("llvm.x86.avx512.permvar.sf.512", table.type, [table, places])

    def _emit(self, inner: ir.OpView, values: Sequence[ir.Value], lanes: int | None) -> ir.Value:
        name, source, result = inner.name, inner.operands[0].type, inner.result.type
        if name == "arith.index_cast":
            return values[0]
        if name == "arith.extf" and held_type(source) != source:
            return self.widen(values[0], source)
        if name == "arith.truncf" and held_type(result) != result:
            return vector_math.narrow(values[0], result, self.cpu.converts_f16)
        if name in ("arith.maximumf", "arith.minimumf") and not self.cpu.has_nan_extremes:
            is_known = mlir.constant_value(inner.operands[0]) is not None  # LLVM drops the NaN test on a constant.
            return extreme(name[6:9], *(values[::-1] if is_known else values))
        if name == "arith.fptosi":  # After a failed check any value may come, and must not be poison.
            return op("llvm.freeze", op(name, *values, to=vector_of(result, lanes)))
        if name.startswith("math.") and name not in _IN_HARDWARE:
            return self._function(name, values, lanes)
        attributes = {"predicate": inner.attributes["predicate"]} if "predicate" in inner.attributes else {}
        return mlir.create(name, [vector_of(held_type(result), lanes)], values, 0, **attributes).result

    def _function(self, name: str, values: Sequence[ir.Value], lanes: int | None) -> ir.Value:
        is_f32 = isinstance(code.element_of(values[0]), ir.F32Type)
        in_libm = name.removeprefix("math.").replace("powf", "pow") + "f" * is_f32
        if is_f32 and self.cpu.has_nan_extremes and name in vector_math.NEON_F32_FUNCTIONS:
            return vector_math.NEON_F32_FUNCTIONS[name](values[0])
        if is_f32 and name == "math.exp":
            return vector_math.exp(values[0], by_ldexp=self.cpu.scales_vectors)
        if is_f32 and name in vector_math.F32_FUNCTIONS:
            return vector_math.F32_FUNCTIONS[name](values[0])
        if not is_f32 and name in wide_math.F64_FUNCTIONS:
            return wide_math.F64_FUNCTIONS[name](values[0])
        if not is_f32 and lanes and self.cpu.vector_abi and in_libm in _IN_LIBMVEC:
            return self._each_register(in_libm, values, lanes)
        if not is_f32 or lanes is None:
            return self._each_lane(in_libm, values, lanes)
        result, is_beyond = vector_math.PARTIAL_F32_FUNCTIONS[name](*values)
        any_beyond = compare("ne", op("llvm.bitcast", is_beyond, to=integer(lanes)), 0)
        return code.choose(
            any_beyond, lambda: [select(is_beyond, self._each_lane(in_libm, values, lanes), result)], [result]
        )[0]

    def _each_register(self, function: str, values: Sequence[ir.Value], lanes: int) -> ir.Value:
        """Calls glibc's vector form of an f64 function, which takes exactly one register of each operand."""
        width = self.cpu.vector_bytes // 8
        name = f"_ZGV{self.cpu.vector_abi}N{width}{'v' * len(values)}_{function}"
        parts = [
            self.unit.call_libm(
                name, [code.shuffle(x, x, [min(i, lanes - 1) for i in range(at, at + width)]) for x in values]
            )
            for at in range(0, lanes, width)
        ]
        while len(parts) > 1:
            count = 2 * (lanes_of(parts[0]) or 1)
            parts = [code.shuffle(a, b, range(count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return code.shuffle(parts[0], parts[0], range(lanes))

    def _each_lane(self, function: str, values: Sequence[ir.Value], lanes: int | None) -> ir.Value:
        if lanes is None:
            return self.unit.call_libm(function, values)
        # A loop over the stack keeps the code small, and costs little beside the calls.
        element = code.element_of(values[0])
        copies = [code.stack_memory(element, lanes) for _ in values]
        for value, copy in zip(values, copies, strict=True):
            code.store(value, copy)

        def call(i: Int) -> None:
            places = [code.advance(copy, i, element) for copy in copies]
            code.store(self.unit.call_libm(function, [code.load(place, element) for place in places]), places[0])

        code.repeat(0, lanes, 1, call, unroll=False)
        return code.load(copies[0], values[0].type)

    def run(
        self,
        ops: Sequence[ir.OpView],
        lookup: Callable[[ir.Value], Spread],
        values: dict[ir.Value, Spread],
        index: Callable[[int], Spread],
        memory: Callable[[ir.Value], Memory],
    ) -> None:
        """Emits a generic's body into `values`. `lookup` gives any value that the body reads."""

        def extract(inner: ir.OpView, guard: Spread | None) -> Spread:
            tensor, *place = inner.operands
            return self.gather(memory(tensor), [lookup(at) for at in place], inner.result.type, guard)

        for inner in ops:
            if inner.name == "linalg.index":
                values[inner.result] = index(mlir.number(inner, "dim"))
            elif inner.name == "tensor.extract":
                values[inner.result] = extract(inner, None)
            elif inner.name == "scf.if":  # a padded gather: an extract if in bounds, and otherwise zero
                values[inner.result] = extract(mlir.body(inner).operations[0], lookup(inner.operands[0]))
            else:
                values[inner.result] = self.apply(inner, [lookup(operand) for operand in inner.operands])


def _literal(value: ir.Value) -> object:
    """A program's integers are written as i64, and narrowed where they are used."""
    narrowed = mlir.defined_by(value, "arith.trunci")
    return mlir.constant_value(value if narrowed is None else narrowed.operands[0])


def _from_memory(value: ir.Value, type_: ir.Type) -> ir.Value:
    return compare("ne", value, 0) if type_ == integer(1) else value
