"""Loads, stores and atomics."""

import re

import numpy as np

from ptx import formats
from ptx.decoding import instruction
from ptx.faults import Unsupported
from ptx.formats import ANY, BYTES
from ptx.races import Release

# A generic address is a global one, unless it has one of these bits.
_WINDOWS = {"shared": 1 << 61, "local": 1 << 62}
# The scope `cta` is left out: the race checker would take it for `gpu`.
_ORDERING = "global|shared(?:::cta)?|gpu|sys|relaxed|acquire|release|acq_rel"
_HINTS = "local|const|volatile|nc|ca|cg|cs|cv|wb|wt|L1::evict_(?:first|last)|L2::cache_hint"
_COMBINE = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def as_tuple(operand):
    return operand if isinstance(operand, tuple) else (operand,)


class _Access:
    """Where the active threads' addresses lie, and how the access is ordered."""

    def __init__(self, block, address, modifiers, is_atomic=False):
        self.block, self.threads = block, block.active_threads
        self.addresses = block.addresses(address)[self.threads]
        if named := re.search("global|shared|local|const", modifiers):
            self.name = named[0].replace("const", "global")
        else:
            self.name = next((name for name, bit in _WINDOWS.items() if (self.addresses & bit).all()), "global")
            self.addresses = self.addresses - _WINDOWS.get(self.name, 0)
        self.space = block.spaces[self.name]
        self.acquires, self.releases = "acq" in modifiers, bool(re.search("release|acq_rel", modifiers))
        self.is_strong = is_atomic or self.acquires or self.releases or bool(re.search("volatile|relaxed", modifiers))
        block.has_polled = self.is_strong and self.name == "global"

    def gather(self, operands, type_):
        """One row of values for each thread."""
        return np.stack([self.block.read(operand, type_) for operand in as_tuple(operands)], 1)[self.threads]

    def scatter(self, registers, rows, type_):
        values = np.zeros((len(as_tuple(registers)), len(self.block.threads)), formats.DTYPES[type_])
        values[:, self.threads] = rows.view(values.dtype).T
        for register, column in zip(as_tuple(registers), values, strict=True):
            self.block.write(register, column, type_)

    def synchronise(self, reads):
        """A write that also reads passes on the releases that came before it."""
        if self.name != "global" or not (self.acquires or self.releases):
            return
        order, published = self.block.order, self.space.releases
        threads, addresses = self.threads.tolist(), self.addresses.tolist()
        for thread, address in zip(threads, addresses, strict=True):
            if self.acquires and address in published:
                order.acquire(thread, published[address])
        if self.releases:
            for release, address in zip(order.release(threads), addresses, strict=True):
                published[address] = (
                    Release((release, published[address])) if reads and address in published else release
                )


@instruction(f"ld.param.(type_={ANY})")
def load_parameter(block, result, address, type_):
    bits = block.read(address.base, "b64") >> 8 * address.offset
    block.write(result, formats.to_values(bits, type_), type_)


@instruction(f"st.param.(type_={ANY})")
def store_parameter(block, address, value, type_):
    if address.offset:
        raise Unsupported("the emulator passes a parameter in one piece")
    block.write(address.base, block.read(value, type_), type_)


@instruction("cvta(inverse=.to)?.(space=global|const|shared|local).u64")
def convert_address(block, result, address, inverse, space):
    block.write(result, block.read(address, "s64") + _WINDOWS.get(space, 0) * (-1 if inverse else 1), "s64")


@instruction("createpolicy.fractional.L2::evict_(first|last).b64")
def create_policy(block, result, fraction):
    """There is no cache here, and loads and stores ignore a policy."""


@instruction(f"ld(modifiers=(.({_ORDERING}|{_HINTS}))*)(.v[24])?.(type_={ANY})")
def load(block, results, address, policy=None, *, modifiers, type_):
    access, width = _Access(block, address, modifiers), len(as_tuple(results)) * BYTES[type_]
    rows = access.space.load(block.order, access.threads, access.addresses, width, access.is_strong)
    access.scatter(results, rows, type_)
    access.synchronise(reads=True)


@instruction(f"st(modifiers=(.({_ORDERING}|{_HINTS}))*)(.v[24])?.(type_={ANY})")
def store(block, address, values, policy=None, *, modifiers, type_):
    access = _Access(block, address, modifiers)
    rows = access.gather(values, type_).view(np.uint8)
    access.space.store(block.order, access.threads, access.addresses, rows, access.is_strong)
    access.synchronise(reads=False)


@instruction(f"atom(modifiers=(.({_ORDERING}))*).(function={'|'.join(_COMBINE)})(.v[24])?.(type_={ANY})")
def atomic(block, results, address, *operands, modifiers, function, type_):
    access = _Access(block, address, modifiers, is_atomic=True)
    values = [access.gather(operand, type_) for operand in operands]

    def combine(old, which):
        return _COMBINE[function](old.view(values[0].dtype), *(value[which] for value in values)).view(np.uint8)

    old = access.space.update(block.order, access.threads, access.addresses, values[0][0].nbytes, combine)
    access.scatter(results, old, type_)
    access.synchronise(reads=True)
