"""Instructions by which the 32 threads of a warp exchange values."""

import numpy as np

from ptx.decoding import instruction
from ptx.faults import Unsupported

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _require_whole_warps(block, members):
    if (block.read(members, "s32") != -1).any():
        raise Unsupported("the emulator exchanges values only among all the threads of a warp")


@instruction("shfl.sync.(mode=bfly|idx|up|down).b32", gathers="warp")
def shuffle(block, result, value, step, limits, members, mode):
    """`limits` holds the last lane that may be read, and above it a mask that cuts the warp into segments."""
    _require_whole_warps(block, members)
    lane, step, limits = block.threads & 31, block.read(step, "s32") & 31, block.read(limits, "s32")
    segment = limits >> 8 & 31
    first = lane & segment
    bound = first | limits & 31 & ~segment
    source = {"bfly": lane ^ step, "idx": first | step & ~segment, "up": lane - step, "down": lane + step}[mode]
    source = np.where(source >= bound if mode == "up" else source <= bound, source, lane)
    block.write(result, block.read(value, "b32")[block.threads - lane + source], "b32")


@instruction(f"redux.sync.(function={'|'.join(_REDUCTIONS)}).(type_=[sub]32)", gathers="warp")
def reduce(block, result, value, members, function, type_):
    _require_whole_warps(block, members)
    block.write(result, _REDUCTIONS[function].reduce(block.read(value, type_).reshape(-1, 32), 1).repeat(32), type_)


@instruction("vote.sync.ballot.b32", gathers="warp")
def ballot(block, result, vote, members):
    _require_whole_warps(block, members)
    block.write(result, np.packbits(block.read(vote, "pred"), bitorder="little").view("u4").repeat(32), "b32")


@instruction("elect.sync", gathers="warp")
def elect(block, results, members):
    _require_whole_warps(block, members)
    lane, is_elected = results
    block.write(lane, block.read(0, "b32"), "b32")
    block.write(is_elected, block.threads % 32 == 0, "pred")
