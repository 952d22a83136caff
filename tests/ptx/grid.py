"""Runs the blocks of one launch.

Blocks start in order, a few at a time. Each runs until it touches global memory with an atomic or a volatile access,
and then one is picked at random. So a block that spins does wait, and the last to finish need not be the last one.
"""

import functools
import random

import numpy as np

from ptx import accesses, copies, floats, integers, moves, tensor_cores, tensor_maps, warps  # noqa: F401
from ptx.block import Block
from ptx.faults import Deadlock
from ptx.memory import Global
from ptx.parser import parse

_RESIDENT_BLOCKS = 8
_MOST_IDLE_TURNS = 2000
_parsed = functools.lru_cache(maxsize=64)(parse)


def run(code, arguments, programs, seed=0):
    """Launches a `DeviceCode`. `seed` decides how the blocks take turns."""
    module, memory, choices = _parsed(code.ptx), Global(), random.Random(seed)
    # Triton adds two parameters of its own: its global scratch, and one for profiling. The first is as large as the
    # kernel's, and aligned as a GPU's allocator would and a CPU's does not.
    scratch = np.zeros(arguments[-4] * programs + 128, np.uint8)
    values = dict(zip(module.entry.parameters, [*arguments, -(-scratch.ctypes.data // 128) * 128, 0], strict=True))
    started, resident, idle_turns = 0, [], 0
    with np.errstate(all="ignore"):
        while resident or started < programs:
            while len(resident) < _RESIDENT_BLOCKS and started < programs:
                block = Block(module, code, memory, started, programs, values)
                resident.append(block.run(module.entry, block.everyone))
                started += 1
            turn, changes = choices.choice(resident), memory.changes
            if has_ended := next(turn, None) is None:
                resident.remove(turn)
            idle_turns = 0 if has_ended or memory.changes > changes else idle_turns + 1
            if idle_turns > _MOST_IDLE_TURNS:
                raise Deadlock("every block that has started waits for a value that none of them writes")
