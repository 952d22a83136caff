"""One block of threads: its registers and its memory, and which instruction each thread is at.

Threads at one instruction run it together. After a branch has parted them, the ones that are furthest behind go
first, and those at a barrier or a shuffle wait for the others.
"""

from collections import defaultdict

import numpy as np

from ptx import formats
from ptx.decoding import instruction
from ptx.faults import Deadlock, Fault, Unsupported
from ptx.memory import Local, Shared
from ptx.parser import SINK, SPECIAL, Register
from ptx.races import Order

_UNSET = 0x7FF1DEAD7FC17FC1  # This is NaN in every format, and no address.


class _Registers(dict):
    """A register's array is replaced and never changed, so two may share one."""

    def __init__(self, threads):
        self.threads = threads

    def __missing__(self, operand):
        if isinstance(operand, Register):
            return self[_UNSET if operand.bytes > 1 else 1].astype(formats.UNSIGNED[operand.bytes])
        return self.setdefault(operand, np.full(self.threads, operand % 2**64, np.uint64))


class Block:
    def __init__(self, module, code, memory, number, count, arguments):
        self.number, self.threads = number, np.arange(code.threads)
        self.active = self.everyone = np.ones(code.threads, bool)
        self.spaces = {
            "global": memory,
            "shared": Shared(code.shared_bytes),
            "local": Local(module.local_bytes, code.threads),
        }
        self.order = Order(number, code.threads)
        self.has_polled = False  # It has just looked at memory that another block may be about to write.
        self.unfinished = defaultdict(lambda: [[]])  # for each kind of asynchronous work, its groups, the open one last
        self.mbarriers = {}
        self.registers = _Registers(code.threads)
        special = {"%tid.x": self.threads, "%laneid": self.threads % 32, "%ntid.x": code.threads}
        special |= {"%ctaid.x": number, "%nctaid.x": count}
        for name, register in SPECIAL.items():
            self.registers[register] = np.full(code.threads, special.get(name, name.startswith("%n")), np.uint32)
        for register, value in arguments.items():
            self.write(register, self.registers[value], "b64")

    def read(self, operand, type_):
        return formats.to_values(self.registers[operand], type_)

    def write(self, register, values, type_):
        if register is not SINK:
            bits = formats.to_bits(values, type_, register.bytes)
            is_whole = self.active is self.everyone
            self.registers[register] = bits if is_whole else np.where(self.active, bits, self.registers[register])

    def uniform(self, operand, type_):
        """The value in the first active thread, for an instruction that one thread issues for all."""
        return int(self.read(operand, type_)[self.active.argmax()])

    def addresses(self, operand):
        base = self.registers[operand.base]
        addresses = base.astype(np.int64) + operand.offset
        return addresses & 0xFFFFFFFF if base.itemsize == 4 else addresses

    @property
    def active_threads(self):
        return self.threads if self.active is self.everyone else self.threads[self.active]

    def run(self, function, threads):
        """A generator, which yields True wherever another block should have a turn."""
        waiting = {0: threads}
        while waiting:
            start = self._choose(function.code, waiting)
            threads = waiting.pop(start)
            for at in range(start, len(function.code)):
                step = function.code[at]
                self.active = threads if step.guard is None else self._guarded(threads, step)
                if step.meaning.run is None:
                    if self.active is not None and step.operands:
                        self._join(waiting, step.operands[0], self.active)
                    self._join(waiting, at + 1, threads if self.active is None else threads & ~self.active)
                    break
                if self.active is not None:
                    self._execute(step)
                if self.has_polled:
                    self.has_polled = False
                    yield True
                if waiting and (at + 1 in waiting or function.code[at + 1].meaning.gathers):
                    self._join(waiting, at + 1, threads)
                    break

    def _guarded(self, threads, step):
        holds = self.read(step.guard, "pred")
        active = threads & (~holds if step.is_negated else holds)
        count = np.count_nonzero(active)
        return self.everyone if count == len(active) else active if count else None

    def _join(self, waiting, at, threads):
        if threads.any():
            threads = waiting[at] | threads if at in waiting else threads
            waiting[at] = self.everyone if threads.all() else threads

    def _choose(self, code, waiting):
        def can_go(at):
            gathers, warps = code[at].meaning.gathers, waiting[at].reshape(-1, 32)
            return not gathers or (warps.all() if gathers == "block" else (warps == warps[:, :1]).all())

        if (at := next(filter(can_go, sorted(waiting)), None)) is None:
            raise Deadlock(f"only some threads of block {self.number} reach `{code[min(waiting)].text}`")
        return at

    def _execute(self, step):
        try:
            if step.meaning.gathers and self.active is not self.everyone:
                self._choose([step], {0: self.active})
            step.meaning.run(self, *step.operands)
        except (Fault, Unsupported) as error:
            error.add_note(f"in block {self.number}, at `{step.text}`")
            raise


@instruction("call(.uni)?")
def call(block, *operands):
    results, function, arguments = operands if len(operands) == 3 else ((), *operands)
    threads = block.active
    for parameter, argument in zip(function.parameters, arguments, strict=True):
        block.registers[parameter] = block.registers[argument]
    for _ in block.run(function, threads):
        raise Unsupported("a function that is not inlined cannot wait for another block")
    block.active = threads
    for result, value in zip(results, function.results, strict=True):
        block.write(result, block.read(value, "b64"), "b64")


@instruction("(bar|barrier).sync(.aligned)?", gathers="block")
def barrier(block, number, count=None):
    if count not in (None, len(block.threads)):
        raise Unsupported("the emulator has no barrier for a part of a block")
    block.order.pass_barrier()


@instruction("bar.warp.sync", gathers="warp")
def warp_barrier(block, members):
    block.order.pass_warp_barrier(block.active[::32])


@instruction("griddepcontrol.(wait|launch_dependents)")
def overlap_launches(block):
    """A launch ends here before the next one starts."""
