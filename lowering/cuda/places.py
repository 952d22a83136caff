"""Prints where a program stands: its tile, the positions along each dimension, and the memory there."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from shapescript.dialect import sizes
from shapescript.dialect.sizes import ZERO, Size, Symbol
from shapescript.lowering.cuda.blocks import Dim, Kind
from shapescript.lowering.cuda.descriptors import Descriptor
from shapescript.lowering.cuda.plans import Plan
from shapescript.lowering.cuda.spelling import size_text, type_name
from shapescript.lowering.cuda.steps import Element, Place, Step
from shapescript.lowering.cuda.text import Block, Scope, Settled, Text, shape
from shapescript.lowering.kernel.axes import Span
from shapescript.lowering.kernel.masked_loops import STEPS
from shapescript.lowering.kernel.stages import SCRATCH_ALIGNMENT
from shapescript.lowering.linalg.shapes import element_bytes, ravel, row_major

_BAND = 8  # Programs that run together cover this many rows of tiles, so that they share both operands in L2.


class Places:
    """In all but the general plan, the host has checked that every position and offset fits in 32 bits."""

    def __init__(self, plan: Plan) -> None:
        self.blocks = blocks = plan.blocks
        self.steps, self.is_narrow = blocks.steps, plan.alignment is not None
        self.integer = "tl.int32" if self.is_narrow else "tl.int64"
        self.arguments: dict[ir.Value, str] = {}  # the buffers and scalars that the kernel turns out to need
        self.scratch_bytes = ZERO
        self._scratch: dict[Step, tuple[Size, list[Size]]] = {}  # where each one starts, in bytes, and its shape
        for step in (step for step in self.steps.all if step in blocks.read_back and not step.target):
            inner = [step.extents[loop].substitute(self.steps.largest) for loop in step.inner_loops]
            extents = [*(Size.of(dim.block) for dim in blocks.grid), *inner]
            self._scratch[step] = self.scratch_bytes, extents
            bytes_ = sizes.product(extents) * element_bytes(step.op.element)
            self.scratch_bytes += sizes.cdiv(bytes_, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        self.function = Scope()
        # With scratch memory or descriptors, or more tiles than a grid has, each program takes many tiles.
        self.is_persistent = bool(self._scratch or plan.descriptors) or not self.is_narrow
        if plan.descriptors:  # One tile's last steps then overlap with the loads for the next.
            bounds = "tl.program_id(0)", "all_tiles.to(tl.int32)", "tl.num_programs(0), flatten=True"
            each_tile = Scope(self.function, "tile", bounds, loop="tl.range")
        else:
            each_tile = Scope(self.function, "tile", ("tl.program_id(0)", "tiles", "tl.num_programs(0)"))
        self.tile = each_tile if self.is_persistent else self.function
        self.text = Text(self.tile)
        self._names: dict[Symbol, Block] = {}
        self._firsts: dict[Dim, str] = {}
        self._loops: dict[Dim, Scope] = {}
        self._loaded, self._let_go = set[str](), set[str]()
        self._shared = plan.shared[0].loops if plan.shared else []
        self.number = self.text.let(
            "tile", f"tl.cast({'tile' if self.is_persistent else 'tl.program_id(0)'}, {self.integer})"
        )
        if plan.shared:
            self.function.lines.insert(0, "shares32 = shares.to(tl.int32)")
            self.share, self.number = (self.text.let("tile", f"{self.number} {sign} shares32") for sign in ("%", "//"))
        self._enter_tile(self.number)

    def _enter_tile(self, flat: str) -> None:
        text, grid = self.text, self.blocks.grid
        counts, numbers = [self.size(count).name for count in self.blocks.counts], list[str]()
        is_tiled = len(grid) > 1 and not grid[-2].is_scalar and not self.blocks.columns
        if is_tiled and any(step.op.contraction for step in self.steps.all):
            *counts, rows, columns = counts
            within = text.let("tile", f"{flat} % ({rows} * {columns})") if counts else flat
            top = text.let("tile", f"{within} // ({_BAND} * {columns}) * {_BAND}")
            rest, height = f"({within} - {top} * {columns})", f"tl.minimum({rows} - {top}, {_BAND})"
            numbers = [text.let("tile", f"{top} + {rest} % {height}"), text.let("tile", f"{rest} // {height}")]
            flat = text.let("tile", f"{flat} // ({rows} * {columns})")
        for i, count in reversed(list(enumerate(counts))):
            numbers.insert(0, text.let("tile", f"{flat} % {count}") if i else flat)
            flat = text.let("tile", f"{flat} // {count}") if i else flat
        for dim in self.blocks.columns.values():
            self._place_dim(dim, f"{numbers[-1]} * {dim.block}")
        tile = self.steps.kernel.whole
        for dim, number in zip(grid, numbers, strict=False):
            self._place_dim(dim, f"{number} * {dim.block}")
            for k, size in enumerate(self.steps.shared):
                if self.blocks.free_place[k] == dim.position:
                    first = Symbol(f"first of {dim.symbol.name}")
                    self._names[first] = Block(f"({number} * {dim.block})")
                    tile[k] = Span(Size.of(first), sizes.minimum(Size.of(dim.block), size - Size.of(first)))
        if self.steps.kernel.masked:
            self._names[STEPS] = self.size(self.steps.masked_steps(tile))

    def _lanes(self, dim: Dim) -> Block:
        return Block(self.text.let("lanes", f"tl.arange(0, {dim.block}).to({self.integer})"), (dim,))

    def _place_dim(self, dim: Dim, first: str) -> None:
        self._firsts[dim] = first
        lanes = "" if dim.is_scalar else f" + {self._lanes(dim).name}"
        self._names[dim.symbol] = Block(self.text.let("at", first + lanes), () if dim.is_scalar else (dim,))

    def argument(self, value: ir.Value, stem: str) -> str:
        return self.arguments.setdefault(value, f"{stem}_{len(self.arguments)}")

    def _symbol(self, symbol: Symbol) -> Block:
        if symbol not in self._names:
            if (dim := self.blocks.dims.get(symbol)) is None:
                name = self.argument(self.steps.kernel.shapes.values[symbol], "size")
                self._names[symbol] = Block(self.text.let("n", f"{name}.to({self.integer})"))
            elif dim.kind is Kind.WHOLE:
                self._names[symbol] = self._lanes(dim)
            else:
                self.scope(dim)
        return self._names[symbol]

    def scope(self, dim: Dim | None) -> Scope:
        """The body of a streamed dimension's loop."""
        if dim is None:
            return self.tile
        if dim not in self._loops:
            scope = self._loops[dim] = Scope(self.scope(dim.parent))
            scope.counter = self.text.name("first", scope)
            stop = self.size(dim.volume).name
            scope.bounds = (*(self._own_part(dim, stop) if dim in self._shared else ("0", stop)), str(dim.block))
            self._place_dim(dim, f"tl.cast({scope.counter}, {self.integer})")
        return self._loops[dim]

    def _own_part(self, dim: Dim, stop: str) -> tuple[str, str]:
        """Where this program's part of a shared loop starts and stops. An inner loop has the shares that are left."""
        let, share, shares = self.text.let, self.share, "shares32"
        for outer in self._shared[: self._shared.index(dim) + 1]:
            steps = let("n", f"({self.size(outer.volume).name} + {outer.block - 1}) // {outer.block}")
            if outer is not self._shared[-1]:
                own = let("n", f"tl.maximum(tl.minimum({shares}, {steps}), 1)")
                share, shares = (
                    (f"({share} % {own})", own) if outer is dim else (f"({share} // {own})", f"({shares} // {own})")
                )
        span = let("n", f"({steps} + {shares} - 1) // {shares} * {dim.block}")
        start = let("n", f"tl.minimum({share}, {shares}) * {span}")
        return start, let("n", f"tl.minimum({start} + {span}, {stop})")

    def load_through(self, descriptor: Descriptor) -> Block:
        """What lies past the matrix's end reads as 0."""

        def before_tiles(size: Size) -> str:
            values = self.steps.kernel.shapes.values
            return size_text(size, {s: f"{self.argument(values[s], 'size')}.to(tl.int32)" for s in size.symbols()})

        dims, name = descriptor.dims, self.text.name("matrix", self.function)
        start = f"{self.argument(descriptor.buffer, 'buffer')} + {before_tiles(descriptor.start)}"
        extents, strides = (", ".join(map(before_tiles, x)) for x in ([d.volume for d in dims], descriptor.strides))
        layout = f"[{extents}], [{strides}, 1]"
        self.function.lines.append(f"{name} = tl.make_tensor_descriptor({start}, {layout}, {shape(dims)})")
        for dim in dims:
            self._symbol(dim.symbol)
        box, sides = f"{name}.load([{', '.join(self._firsts[dim] for dim in dims)}])", dims[-2:]
        loaded = self.text.let("x", box if dims == sides else f"tl.reshape({box}, {shape(sides)})")
        return Block(loaded, sides, frozenset(sides))

    def size(self, size: Size, order: Sequence[Dim] = (), is_wide: bool = False) -> Block:
        """A size that the program computes with, and does not only address by, must be wide."""
        blocks = {symbol: self._symbol(symbol) for symbol in size.symbols()}
        dims = tuple(dim for dim in order if any(dim in block.dims for block in blocks.values()))
        form = "tl.cast({}, tl.int64)" if is_wide else "{}"
        names = {symbol: form.format(self.text.aligned(block, dims)) for symbol, block in blocks.items()}
        spelt = size_text(size, names)
        if is_wide and not blocks:
            spelt = f"tl.full([], {spelt}, tl.int64)"
        return Block(spelt if spelt.isalnum() else self.text.let("n", spelt), dims)

    def live(self, dims: Sequence[Dim], order: Sequence[Dim]) -> Block | None:
        """Which positions along `dims` exist. Nothing, if all do."""
        masks = []
        for dim in dims:
            may_be_outrun = len(self.blocks.columns) > 1 and dim in self.blocks.columns.values()  # by a wider result
            if may_be_outrun or dim.volume.literal is None or dim.volume.literal % dim.block or dim.volume == 0:
                masks.append(
                    self.text.combine(f"{{0}} < {self.size(dim.volume).name}", [self._symbol(dim.symbol)], order)
                )
                self.settle(masks[-1], dim, True, dim.volume)
        if len(masks) > 1:
            return self.text.combine(" & ".join(["{}"] * len(masks)), masks, order)
        return masks[0] if masks else None

    def settle(self, mask: Block, dim: Dim, value: bool, edge: Size, is_after: bool = False) -> None:
        """Notes that a mask has one value wherever `dim` stands before `edge`, or with `is_after` from there on."""
        if dim.kind is Kind.STREAMED and all(len(d.loops) < len(dim.loops) for d in self.blocks.dims_of([edge])):
            edges = self.size(edge, self.blocks.shape_of([edge]))
            position = f"tl.{'max' if is_after else 'min'}({edges.name})" if edges.dims else edges.name
            constant = f"tl.full({shape(mask.dims)}, {int(value)}, tl.int1)"
            self.scope(dim).settled[mask.name] = Settled(constant, position, is_after)

    def address(self, element: Element, order: Sequence[Dim]) -> Block:
        return self.text.combine(
            f"{self.argument(element.root, 'buffer')} + {{0}}", [self.size(element.offset, order)], order
        )

    def home(self, step: Step, place: Place, order: Sequence[Dim]) -> Block:
        """The address where a stored step's result lies."""
        if step.target:
            return self.address(step.target.at(place), order)
        start, extents = self._scratch[step]
        lanes = []
        for dim in self.blocks.grid:
            lane = Symbol(f"lane of {dim.symbol.name}")
            self._names[lane] = Block("0") if dim.is_scalar else self._lanes(dim)
            lanes.append(Size.of(lane))
        offset = self.size(ravel([*lanes, *(place[loop] for loop in step.inner_loops)], row_major(extents)), order)
        element = "tl.int8" if str(step.op.element) == "i1" else type_name(step.op.element)
        own = f"scratch + tl.program_id(0).to(tl.int64) * scratch_bytes + {self.size(start).name}"
        return self.text.combine(
            self.text.let("local", f"({own}).to(tl.pointer_type({element}))") + " + {0}", [offset], order
        )

    def load(self, address: Block, element: ir.Type, mask: Block | None) -> Block:
        masked = f", mask={self.text.aligned(mask, address.dims)}, other=0" if mask else ""
        self._loaded.add(address.name)
        again = ', cache_modifier=".cg"' * (address.name in self._let_go)  # It also keeps Triton from merging the two.
        name = self.text.let("x", f"tl.load({address.name}{masked}{again})" + " != 0" * (str(element) == "i1"))
        return Block(name, address.dims)

    def let_go_of_loads(self) -> None:
        """What has been loaded so far is loaded again if it is needed, and so takes no registers until then."""
        self._let_go |= self._loaded

    def store(self, address: Block, value: Block, element: ir.Type, dims: Sequence[Dim], scope: Scope) -> None:
        where = self.text.aligned(address, dims) + f" + tl.zeros({shape(dims)}, tl.int32)" * (
            len(address.dims) < len(dims)
        )
        what = self.text.aligned(value, dims) + ".to(tl.int8)" * (str(element) == "i1")
        mask = f", mask={self.text.aligned(live, dims)}" if (live := self.live(dims, dims)) else ""
        scope.lines.append(f"tl.store({where}, {what}{mask})")
