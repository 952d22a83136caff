"""`cp.async`, and the two ways to wait for asynchronous work: groups and mbarriers."""

from dataclasses import dataclass, field

import numpy as np

from ptx.decoding import instruction
from ptx.faults import Deadlock, Fault, Misaligned

SHARED = "shared(::cta|::cluster)?"
_KINDS = "(kind=cp.async|cp.async.bulk|wgmma)"


def swizzled(addresses, span):
    """Within each `span` bytes, the 16-byte chunks are permuted by the number of the 128-byte line."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4


@instruction(f"cp.async.c[ag].{SHARED}.global(.L2::(64|128|256)B)?")
def copy(block, target, source, width, present=None):
    """Only the first `present` bytes are read, and the rest are zeros."""
    threads, shared = block.active_threads, block.spaces["shared"]
    present = block.read(width if present is None else present, "u32")[threads]
    rows, reads = np.zeros((len(threads), width), np.uint8), present > 0
    if reads.any():
        sources = block.addresses(source)[threads[reads]]
        rows[reads] = block.spaces["global"].load(block.order, threads[reads], sources, width)
    targets = block.addresses(target)[threads]
    shared.store(block.order, threads, targets, rows * (np.arange(width) < present[:, None]))
    block.unfinished["cp.async"][-1].append(shared.hold(block.order, threads, targets, width, is_write=True))


@instruction(f"{_KINDS}.commit_group(.sync.aligned)?")
def commit_group(block, kind):
    """Each thread has groups of its own, but Triton's threads all make the same ones."""
    block.unfinished[kind].append([])


@instruction(f"{_KINDS}.wait_group(.read|.sync.aligned)?")
def wait_for_groups(block, left, kind):
    groups = block.unfinished[kind]
    while len(groups) > left + 1:
        for finish in groups.pop(0):
            finish()


@instruction(f"fence.proxy.async(.{SHARED}|.global)?|fence.proxy.tensormap::generic.acquire.gpu")
def fence_proxy(block, *operands):
    """There is only one view of memory here."""


@dataclass
class Mbarrier:
    """A phase ends when all its arrivals have come, and all the bytes that they announced."""

    count: int
    arrivals: int = 0
    missing_bytes: int = 0
    phase: int = 0
    copies: list = field(default_factory=list)  # each with its phase, and the function that ends it

    def advance(self, arrivals, missing_bytes):
        self.arrivals += arrivals
        self.missing_bytes += missing_bytes
        if self.arrivals > self.count:
            raise Fault("an mbarrier has more arrivals than it was made for")
        if self.arrivals == self.count and not self.missing_bytes:
            self.arrivals, self.phase = 0, self.phase + 1


def _place(block, address):
    if (place := int(block.addresses(address)[block.active.argmax()])) % 8:
        raise Misaligned("an mbarrier has an address that is no multiple of 8")
    return place


def mbarrier_at(block, address):
    if (place := _place(block, address)) not in block.mbarriers:
        raise Fault(f"no mbarrier has been made at {place}")
    return block.mbarriers[place]


@instruction(f"mbarrier.init.{SHARED}.b64")
def make_mbarrier(block, address, count):
    block.mbarriers[_place(block, address)] = Mbarrier(block.uniform(count, "u32"))


@instruction(f"mbarrier.inval.{SHARED}.b64")
def drop_mbarrier(block, address):
    mbarrier_at(block, address)
    del block.mbarriers[_place(block, address)]


@instruction(f"mbarrier.arrive.expect_tx.{SHARED}.b64")
def arrive(block, state, address, expected):
    threads = block.active_threads
    mbarrier_at(block, address).advance(len(threads), int(block.read(expected, "u32")[threads].sum()))


@instruction(f"mbarrier.try_wait.parity.{SHARED}.b64", gathers="block")
def wait_for_phase(block, result, address, parity):
    """Every copy has landed and every thread is here, so a phase that has not ended never will."""
    mbarrier = mbarrier_at(block, address)
    if mbarrier.phase % 2 == block.uniform(parity, "u32") % 2:
        raise Deadlock(f"the phase has {mbarrier.arrivals} arrivals, and lacks {mbarrier.missing_bytes} bytes")
    while mbarrier.copies and mbarrier.copies[0][0] < mbarrier.phase:
        _, finish = mbarrier.copies.pop(0)
        finish(is_seen_by_all=True)
    block.write(result, block.everyone, "pred")
