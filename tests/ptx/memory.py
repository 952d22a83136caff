"""Global, shared and local memory. An access is a row of bytes for each thread, aligned to its own length."""

import ctypes

import numpy as np

from ptx.faults import Fault, Misaligned, Race
from ptx.races import Shadow

_PAGE = 4096
# All of this process's memory but the first page. A stray access crashes, as it does under the interpreter.
_PROCESS = np.frombuffer((ctypes.c_uint8 * ((1 << 47) - _PAGE)).from_address(_PAGE), np.uint8)


class Space:
    """`order` is that of the block which makes the access."""

    def __init__(self, data, origin=0):
        self.data, self.origin = data, origin

    def rows(self, threads, addresses, width):
        if (misaligned := addresses & width - 1).any():
            raise Misaligned(f"thread {threads[misaligned.argmax()]} has an address that is no multiple of {width}")
        offsets = addresses - self.origin
        if (outside := offsets.view(np.uint64) > len(self.data) - width).any():
            raise Fault(f"thread {threads[outside.argmax()]} is outside {type(self).__name__.lower()} memory")
        return offsets // width

    def view(self, width):
        return self.data[: len(self.data) // width * width].reshape(-1, width)

    def load(self, order, threads, addresses, width, is_strong=False):
        rows = self.rows(threads, addresses, width)
        self.watch_read(order, threads, rows, width, is_strong)
        return self.view(width).take(rows, 0)

    def store(self, order, threads, addresses, data, is_strong=False):
        width = data.shape[1]
        rows, view = self.rows(threads, addresses, width), self.view(width)
        self.watch_write(order, threads, rows, width, view.take(rows, 0) != data, is_strong)
        view[rows] = data
        if not is_strong and (lost := view.take(rows, 0) != data).any():
            raise Race(f"thread {threads[lost.any(1).argmax()]} and another write different values to one place")

    def update(self, order, threads, addresses, width, combine):
        """Replaces rows by `combine(old, which)`, and gives the old ones. Threads that share a row take turns."""
        rows, view = self.rows(threads, addresses, width), self.view(width)
        old, left = np.empty((len(rows), width), np.uint8), np.arange(len(rows))
        before = view.take(rows, 0)
        while len(left):
            _, firsts = np.unique(rows[left], return_index=True)
            turn, left = left[firsts], np.delete(left, firsts)
            old[turn] = view[rows[turn]]
            view[rows[turn]] = combine(old[turn], turn)
        self.watch_read(order, threads, rows, width, True)
        self.watch_write(order, threads, rows, width, view.take(rows, 0) != before, True)
        return old

    def watch_read(self, order, threads, rows, width, is_strong):
        """Only memory that threads share has anything to check."""

    def watch_write(self, order, threads, rows, width, changed, is_strong):
        """`changed` tells the bytes that get a new value."""


class Local(Space):
    def __init__(self, size, threads):
        super().__init__(np.full(size, 0xFF, np.uint8))
        self.frames = np.tile(self.data, threads)

    def rows(self, threads, addresses, width):
        return super().rows(threads, addresses, width) + threads * (len(self.data) // width)

    def view(self, width):
        return self.frames.reshape(-1, width)


class Global(Space):
    """It lasts for one launch, so a race between two launches is none."""

    def __init__(self):
        super().__init__(_PROCESS, _PAGE)
        self.shadow, self.pages = Shadow(0), {}  # Each page that is touched gets the next page of the shadow.
        self.releases = {}  # for an address, what a thread that acquires there comes to know
        self.changes = 0

    def _shadow_rows(self, rows, width):
        pages, within = np.divmod(rows, _PAGE // width)
        slots = np.array([self.pages.setdefault(page, len(self.pages)) for page in pages.tolist()])
        self.shadow.grow(len(self.pages) * _PAGE)
        return slots * (_PAGE // width) + within

    def watch_read(self, order, threads, rows, width, is_strong):
        access = order, threads, self._shadow_rows(rows, width), width
        self.shadow.check_read(*access, is_strong)
        self.shadow.note_read(*access, is_strong)

    def watch_write(self, order, threads, rows, width, changed, is_strong):
        access = order, threads, self._shadow_rows(rows, width), width
        self.shadow.check_write(*access, changed, is_strong)
        self.shadow.note_write(*access, is_strong)
        self.changes += bool(changed.any())


class Shared(Space):
    """An asynchronous access takes effect at once, but its bytes are out of bounds until it has been waited for."""

    def __init__(self, size):
        super().__init__(np.full(size, 0xFF, np.uint8))
        padded = -(-size // 128) * 128
        self.shadow = Shadow(padded)
        self.being_read, self.being_written = np.zeros((2, padded), np.int16)

    def watch_read(self, order, threads, rows, width, is_strong):
        if self.being_written.reshape(-1, width).take(rows, 0).any():
            raise Race("this reads what an asynchronous copy may not have written yet")
        self.shadow.check_read(order, threads, rows, width, is_strong)
        self.shadow.note_read(order, threads, rows, width, is_strong)

    def watch_write(self, order, threads, rows, width, changed, is_strong):
        if self.being_read.reshape(-1, width).take(rows, 0).any():
            raise Race("this overwrites what an asynchronous instruction may still be reading")
        if (self.being_written.reshape(-1, width).take(rows, 0) * changed).any():
            raise Race("this overwrites what an asynchronous copy may still be writing")
        self.shadow.check_write(order, threads, rows, width, changed, is_strong)
        self.shadow.note_write(order, threads, rows, width, is_strong)

    def hold(self, order, threads, addresses, width, is_write):
        """Keeps an access that has just been made open. Gives the function that ends it."""
        rows, counts = addresses // width, (self.being_written if is_write else self.being_read).reshape(-1, width)
        counts[rows] += 1

        def finish(is_seen_by_all=False):
            counts[rows] -= 1
            if is_seen_by_all:
                self.shadow.forget_writes(rows, width)
            else:
                (self.shadow.note_write if is_write else self.shadow.note_read)(order, threads, rows, width)

        return finish
