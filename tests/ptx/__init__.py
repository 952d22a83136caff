"""Runs the PTX that Triton compiled on CPU memory, with a block's threads as NumPy lanes.

Triton's interpreter runs a kernel's source, so it sees neither a miscompilation nor a race. This sees both.

| Files | Job |
|---|---|
| `backend.py`, `grid.py` | Stand in for the interpreter, and run the blocks of a launch |
| `parser.py`, `decoding.py` | Read the text, and find the function that carries out each instruction |
| `block.py`, `formats.py` | Registers, and the course of the threads |
| `memory.py`, `races.py` | Global, shared and local memory, and the checks on each access |
| `integers.py`, `floats.py`, `moves.py`, `accesses.py`, `warps.py` | Families of instructions |
| `tensor_cores.py`, `copies.py`, `tensor_maps.py` | `mma` and `wgmma`, asynchronous copies, and TMA |

It does not model ptxas, the error of `.approx` functions, the order in which tensor cores add, proxy fences,
clusters or warp specialisation.
"""

from ptx.backend import Emulator, emulating
from ptx.faults import Deadlock, Fault, Misaligned, Race, Unsupported
from ptx.grid import run

__all__ = ["Deadlock", "Emulator", "Fault", "Misaligned", "Race", "Unsupported", "emulating", "run"]
