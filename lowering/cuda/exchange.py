"""Prints how the programs that share a tile's reductions combine their results. `shares.py` explains that."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shapescript.dialect import scalars
from shapescript.lowering.cuda.blocks import Use, elements
from shapescript.lowering.cuda.library import COMBINERS
from shapescript.lowering.cuda.places import Places
from shapescript.lowering.cuda.shares import partial_bytes
from shapescript.lowering.cuda.spelling import constant, type_name
from shapescript.lowering.cuda.text import Block, shape
from shapescript.lowering.generics import accumulator_dtype
from shapescript.runtime.abi import COUNTER_BYTES

_MOST_ELEMENTS, _MOST_SHARES = 4096, 32  # that the last program reads at once


def print_exchange(places: Places, uses: Sequence[Use], parts: Sequence[Block]) -> list[Block]:
    """Gives each reduction's whole result. It holds only where `is_last` does."""
    text, lines, room = places.text, places.tile.lines, partial_bytes(places.blocks, uses)
    stores, loads, results = list[str](), list[str](), list[Block]()
    for i, (use, part) in enumerate(zip(uses, parts, strict=True)):
        element, count, function = use.step.op.element, elements(part.dims), str(use.step.op.combiner)
        name, sides = text.variable("total", part.name, places.tile), shape(part.dims)
        memory = f"exchange + {COUNTER_BYTES} + ({places.number} * {sum(room)} + {sum(room[:i])}) * shares32"
        start = text.let("parts", f"({memory}).to(tl.pointer_type({type_name(element)}))")
        axes = [f"[{', '.join(':' if j == k else 'None' for j in range(len(sides)))}]" for k in range(len(sides))]
        lanes = "".join(f" + tl.arange(0, {n}){axes[k]} * {math.prod(sides[k + 1 :])}" for k, n in enumerate(sides))
        stores.append(f"tl.store({start} + {places.share} * {count}{lanes}, {name})")
        identity, step = scalars.identity(function, accumulator_dtype(element)), max(_MOST_ELEMENTS // count, 1)
        step, flat = min(step, max(_MOST_SHARES, 512 // count)), f"flat_{name}"
        loads += [
            f"{flat} = {constant(identity, element, [step, count])}",
            f"for first_{name} in range(0, shares32, {step}):",
            f"    own_{name} = (first_{name} + tl.arange(0, {step}))[:, None]",
            f"    at_{name} = {start} + own_{name} * {count} + tl.arange(0, {count})[None, :]",
            # What other multiprocessors have written is in L2, and may be stale in this one's L1.
            f'    x_{name} = tl.load(at_{name}, own_{name} < shares32, {constant(identity, element)}, cache_modifier=".cg")',
            f"    {flat} = {f'{COMBINERS[function]}({flat}, x_{name})' if function != 'add' else f'{flat} + x_{name}'}",
        ]
        flat = flat if sides else f"tl.reshape({flat}, [{step}])"
        whole = f"tl.sum({flat}, 0)" if function == "add" else f"tl.reduce({flat}, 0, {COMBINERS[function]})"
        whole += f".to({type_name(element)})"
        loads.append(f"{name} = {f'tl.reshape({whole}, {sides})' if len(sides) > 1 else whole}")
        results.append(Block(name, part.dims))
    lines += [
        "is_last = shares32 == 1",
        "if shares32 > 1:",
        *(f"    {line}" for line in stores),
        "    tl.debug_barrier()",
        f"    counter = exchange.to(tl.pointer_type(tl.int32)) + {places.number}",
        '    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == shares32 - 1',
        "    if is_last:",
        "        tl.store(counter, 0)",
        *(f"        {line}" for line in loads),
    ]
    return results
