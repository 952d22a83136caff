"""Prints how the programs that share a tile's reductions combine their results. `shares.py` explains that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from shapescript.dialect import scalars
from shapescript.lowering.cuda.blocks import Dim, Use, elements
from shapescript.lowering.cuda.library import COMBINERS
from shapescript.lowering.cuda.places import Places
from shapescript.lowering.cuda.shares import LEVELS, group_size, partial_bytes
from shapescript.lowering.cuda.spelling import constant, type_name
from shapescript.lowering.cuda.text import Block, Scope, Text, shape
from shapescript.lowering.linalg.generics import accumulator_dtype
from shapescript.runtime.abi import COUNTER_BYTES

_MOST_ELEMENTS, _MOST_SHARES = 4096, 32  # that the last program reads at once


class _Part(NamedTuple):
    """A reduction's result so far, and where those of all shares lie in the exchange memory."""

    use: Use
    block: Block
    start: str


def _loading(part: _Part, member: str, within: str) -> str:
    """The results of a block of members, at the offsets `within` each."""
    element, count = part.use.step.op.element, elements(part.block.dims)
    identity = constant(scalars.identity(str(part.use.step.op.combiner), accumulator_dtype(element)), element)
    address = f"{part.start} + (leader + {member} * apart) * {count} + {within}"
    # What other multiprocessors have written is in L2, and may be stale in this one's L1.
    return f'tl.load({address}, {member} < members, {identity}, cache_modifier=".cg")'


def _fading(text: Text, scope: Scope, peak: _Part, dims: Sequence[Dim], member: str) -> str:
    """The factor that takes each member's sums from its own maximum to the group's. Both may still be -inf."""
    whole, count = peak.block, elements(dims)
    lowest = constant(-math.inf, peak.use.step.op.element)
    shift = text.variable("shift", f"tl.where({whole.name} == {lowest}, 0.0, {whole.name})", scope)
    lanes, rows = f"tl.arange(0, {count})[None, :]", whole.dims
    offsets = [
        f"{lanes} // {elements(dims[dims.index(dim) + 1 :])} % {dim.block} * {elements(rows[k + 1 :])}"
        for k, dim in enumerate(rows)
    ]
    if rows:
        shift = f"tl.reshape({text.filled(Block(shift, rows), dims)}, [1, {count}])"
    return f"_weight({_loading(peak, member, ' + '.join(offsets) or '0')} - {shift})"


def _combine(text: Text, scope: Scope, part: _Part, peak: _Part | None) -> None:
    """Sets a part's name to the combination of a group's partial results. A softmax's `peak` is combined already."""
    name, sides, op = part.block.name, shape(part.block.dims), part.use.step.op
    element, function, count = op.element, str(op.combiner), math.prod(sides)
    identity = scalars.identity(function, accumulator_dtype(element))
    step = min(max(_MOST_ELEMENTS // count, 1), max(_MOST_SHARES, 512 // count))
    flat, member, new = (f"{stem}_{name}" for stem in ("flat", "member", "new"))
    fade = f" * {_fading(text, scope, peak, part.block.dims, member)}" if peak else ""
    terms = flat if sides else f"tl.reshape({flat}, [{step}])"
    whole = f"tl.sum({terms}, 0)" if function == "add" else f"tl.reduce({terms}, 0, {COMBINERS[function]})"
    whole += f".to({type_name(element)})"
    scope.lines += [
        f"{flat} = {constant(identity, element, [step, count])}",
        f"for first_{name} in range(0, members, {step}):",
        f"    {member} = (first_{name} + tl.arange(0, {step}))[:, None]",
        f"    {new} = {_loading(part, member, f'tl.arange(0, {count})[None, :]')}{fade}",
        f"    {flat} = " + (f"{flat} + {new}" if function == "add" else f"{COMBINERS[function]}({flat}, {new})"),
        f"{name} = " + (f"tl.reshape({whole}, {sides})" if len(sides) > 1 else whole),
    ]


def _row_major(sides: Sequence[int]) -> str:
    """The terms to add to an address for a block of this shape."""
    axes = [", ".join(":" if j == k else "None" for j in range(len(sides))) for k in range(len(sides))]
    return "".join(f" + tl.arange(0, {n})[{axes[k]}] * {math.prod(sides[k + 1 :])}" for k, n in enumerate(sides))


def print_exchange(places: Places, uses: Sequence[Use], parts: Sequence[Block]) -> list[Block]:
    """Gives each reduction's whole result. It holds only where `is_last` does.

    The members of a group are `apart` slots apart, and their combination goes into the slot of their `leader`.
    """
    room, size, share = partial_bytes(places.blocks, uses), group_size(places.blocks, uses), places.share
    stores, combining, results = list[str](), Scope(places.tile), list[_Part]()
    for i, (use, part) in enumerate(zip(uses, parts, strict=True)):
        name, sides = places.text.variable("total", part.name, places.tile), shape(part.dims)
        memory = f"exchange + {COUNTER_BYTES} + ({places.number} * {sum(room)} + {sum(room[:i])}) * shares32"
        start = places.text.let("parts", f"({memory}).to(tl.pointer_type({type_name(use.step.op.element)}))")
        stores.append(f"tl.store({start} + {share} // apart * apart * {math.prod(sides)}{_row_major(sides)}, {name})")
        results.append(_Part(use, Block(name, part.dims), start))
        _combine(places.text, combining, results[-1], results[0] if use.online and i else None)
    counter = f"({places.number} * shares32 + leader) * {LEVELS} + (apart > 1).to(tl.int32)"
    places.tile.lines += [
        "is_last, apart = shares32 > 0, tl.full([], 1, tl.int32)",
        "while is_last & (apart < shares32):",
        *(f"    {line}" for line in stores),
        f"    leader = {share} // (apart * {size}) * (apart * {size})",
        f"    members = tl.minimum(tl.cdiv(shares32 - leader, apart), {size}).to(tl.int32)",
        f"    counter = exchange.to(tl.pointer_type(tl.int32)) + {counter}",
        "    tl.debug_barrier()",
        '    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == members - 1',
        "    if is_last:",
        "        tl.store(counter, 0)",
        *(f"        {line}" for line in combining.lines),
        "        tl.debug_barrier()",
        f"    apart *= {size}",
    ]
    return [result.block for result in results]
