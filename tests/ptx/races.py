"""Finds accesses that nothing puts in order, whichever order they happened to run in.

Each access has a stamp: its block, that block's time, its thread, and whether it is strong (atomic or volatile).
Each byte remembers the stamps of its last write and of two reads. An earlier access is in order with a later one if
one thread made both, if a barrier lies between them, or if a chain of releases and acquires leads from one to the
other. Strong accesses do not race with each other, nor do writes of the same value.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptx.faults import Race

# From the top, a stamp holds the block's number plus one, the time, the thread and the strong bit. 0 is no access.
_BLOCK_SHIFT, _TICK = 40, 1 << 12


def _block(stamp):
    return (stamp >> _BLOCK_SHIFT) - 1


def _thread(stamp):
    return (stamp & _TICK - 1) >> 1


@dataclass(frozen=True, eq=False)
class Release:
    """What a thread makes visible: its own accesses, its block's up to the last barrier, and what it had acquired."""

    earlier: tuple = ()
    stamp: int = 0
    barrier: int = 0

    @cached_property
    def _horizons(self):
        """For each block, and for each thread that released, the stamp below which its accesses are covered."""
        horizons, seen, pending = defaultdict(int), {self}, [self]
        while pending:
            release = pending.pop()
            block, thread = _block(release.stamp), _thread(release.stamp)
            horizons[block] = max(horizons[block], release.barrier)
            horizons[block, thread] = max(horizons[block, thread], release.stamp + 1)
            pending += (new := set(release.earlier) - seen)
            seen |= new
        return horizons

    def covers(self, stamp):
        return stamp < max(self._horizons[_block(stamp)], self._horizons[_block(stamp), _thread(stamp)])


class Order:
    """What the threads of one block know to have happened."""

    def __init__(self, block, threads):
        self.block = block
        self.start = self.barrier = self.now = block + 1 << _BLOCK_SHIFT
        self.warp_barriers = np.full(threads // 32, self.start)
        self.common = Release()  # what any thread acquired before the last barrier
        self.acquired = defaultdict(list)  # what each thread has acquired since

    def stamps(self, threads, is_strong=False):
        return (self.now + is_strong) + (threads << 1)

    def pass_barrier(self):
        self.barrier = self.now = self.now + _TICK
        if self.acquired:
            self.common = Release((self.common, *(release for own in self.acquired.values() for release in own)))
            self.acquired.clear()

    def pass_warp_barrier(self, warps):
        self.now += _TICK
        self.warp_barriers[warps] = self.now

    def release(self, threads):
        releases = [
            Release((self.common, *self.acquired.get(thread, ())), self.stamps(thread, True), self.barrier)
            for thread in threads
        ]
        self.now += _TICK
        return releases

    def acquire(self, thread, release):
        if release not in self.acquired[thread]:
            self.acquired[thread].append(release)

    def is_settled(self, stamps):
        return (stamps == 0) | ((self.start <= stamps) & (stamps < self.barrier))

    def check(self, stamps, threads, is_strong, now, before):
        """`stamps` has a row of earlier accesses for each of `threads`. `now` and `before` word the two accesses."""
        if not (latest := stamps.max()) or (latest < self.barrier and stamps.min() >= self.start):
            return
        suspect = ~self.is_settled(stamps)
        if not suspect.any():
            return
        threads, stamps = np.broadcast_to(threads[:, None], stamps.shape)[suspect], stamps[suspect]
        others = _thread(stamps)
        in_warp = (others >> 5 == threads >> 5) & (stamps < self.warp_barriers[threads >> 5])
        ordered = ((_block(stamps) == self.block) & ((others == threads) | in_warp)) | (stamps & is_strong == 1)
        for thread, stamp in sorted(set(zip(threads[~ordered].tolist(), stamps[~ordered].tolist(), strict=True))):
            if not any(release.covers(stamp) for release in (self.common, *self.acquired.get(thread, ()))):
                raise Race(f"thread {thread} {now} what thread {_thread(stamp)} of block {_block(stamp)} {before}")


class Shadow:
    """The stamps of a range of bytes. An access names rows of `width` bytes, one for each of `threads`."""

    def __init__(self, size):
        self.stamps = np.zeros((3, size), np.int64)

    def grow(self, size):
        if size > (old := self.stamps.shape[1]):
            self.stamps, stamps = np.zeros((3, 2 * size), np.int64), self.stamps
            self.stamps[:, :old] = stamps

    def check_read(self, order, threads, rows, width, is_strong=False):
        writes, _, _ = self.stamps.reshape(3, -1, width)
        order.check(writes.take(rows, 0), threads, is_strong, "reads", "wrote")

    def check_write(self, order, threads, rows, width, changed, is_strong=False):
        writes, *reads = self.stamps.reshape(3, -1, width)
        order.check(writes.take(rows, 0) * changed, threads, is_strong, "overwrites", "wrote")
        for stamps in reads:
            order.check(stamps.take(rows, 0), threads, is_strong, "overwrites", "read")

    def note_read(self, order, threads, rows, width, is_strong=False):
        """The first and the last reader are kept. A writer may be one of them, but it is not both."""
        _, first, last = self.stamps.reshape(3, -1, width)
        last[rows] = stamps = order.stamps(threads, is_strong)[:, None]
        kept = first.take(rows, 0)
        first[rows[::-1]] = np.where(order.is_settled(kept), stamps, kept)[::-1]

    def note_write(self, order, threads, rows, width, is_strong=False):
        self.stamps[0].reshape(-1, width)[rows] = order.stamps(threads, is_strong)[:, None]

    def forget_writes(self, rows, width):
        self.stamps[0].reshape(-1, width)[rows] = 0
