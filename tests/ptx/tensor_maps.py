"""TMA: tensor maps that are made on the device, and the copies of boxes that they describe."""

import numpy as np

from ptx.copies import SHARED, mbarrier_at, swizzled
from ptx.decoding import instruction
from ptx.faults import Fault, Misaligned, Unsupported

# NVIDIA does not publish the layout of a map's 128 bytes, so this one is the emulator's own. Axis 0 is the innermost.
_MAP = np.dtype(
    [
        ("global_address", "i8"),
        ("global_stride", "i8", 4),
        *((name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")),
        *((name, "u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")),
        ("unused", "u8"),
    ]
)
# The types that are copied bit for bit, by their numbers in PTX.
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 9: 8, 10: 2}
_MOST_BOX = 256


def _for_each_thread(function):
    """Several warps may each copy a box of their own, with one instruction."""

    def run(block, *operands):
        for thread in block.active_threads:
            block.active = block.threads == thread
            function(block, *operands)

    return run


def _issuer(block, address):
    """The block's order, the first active thread, and that thread's address, as a memory access takes them."""
    thread = block.active_threads[:1]
    return block.order, thread, block.addresses(address)[thread]


@instruction(f"tensormap.replace.tile.(name={'|'.join(_MAP.names)}).{SHARED}.b1024.(type_=b32|b64)")
def replace_field(block, address, *operands, name, type_):
    *axis, value = operands
    order, thread, start = _issuer(block, address)
    data = block.read(value, type_)[thread, None].view(np.uint8)
    block.spaces["shared"].store(order, thread, start + _MAP.fields[name][1] + sum(axis) * data.size, data)


@instruction("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned", gathers="warp")
def publish_map(block, target, source, size):
    block.spaces["global"].store(*_issuer(block, target), block.spaces["shared"].load(*_issuer(block, source), size))


class _Box:
    """The addresses of a box's elements, in the tensor and in shared memory."""

    def __init__(self, block, tensor, staged):
        self.map = block.spaces["global"].load(*_issuer(block, tensor), _MAP.itemsize).view(_MAP)[0, 0]
        self.corner, rank = [block.uniform(x, "s32") for x in tensor.coordinates], len(tensor.coordinates)
        self.width, self.span = _ELEMENT_BYTES.get(int(self.map["elemtype"])), 16 << int(self.map["swizzle_mode"])
        self.extents, self.sizes = (self.map[name][:rank].astype(int) for name in ("box_dim", "global_dim"))
        _, thread, (start,) = _issuer(block, staged)
        self._check(rank, start)
        places = np.indices(self.extents[::-1]).reshape(rank, -1)[::-1].T + self.corner
        self.inside = ((places >= 0) & (places < self.sizes)).all(1)
        strides = [self.width, *self.map["global_stride"][: rank - 1]]
        self.threads = thread.repeat(len(places))
        self.in_tensor = (
            block.order,
            self.threads[self.inside],
            self.map["global_address"] + places[self.inside] @ strides,
        )
        self.in_shared = block.order, self.threads, swizzled(start + np.arange(len(places)) * self.width, self.span)

    def _check(self, rank, start):
        if not self.width or self.map["interleave_layout"] or (self.map["element_stride"][:rank] != 1).any():
            raise Unsupported(f"the emulator copies only dense boxes, and converts nothing: {self.map}")
        if self.map["rank"] + 1 != rank or not self.sizes.all() or not all(0 < n <= _MOST_BOX for n in self.extents):
            raise Fault(f"this is no map of {rank} axes: {self.map}")
        row_bytes = self.extents[0] * self.width
        if self.span > 16 and row_bytes != self.span:
            raise Unsupported(f"the emulator swizzles only rows of {self.span} bytes, and these have {row_bytes}")
        offsets = self.map["global_address"], *self.map["global_stride"], row_bytes, self.corner[0] * self.width
        if any(offset % 16 for offset in offsets) or start % 128:
            raise Misaligned("a box needs rows at multiples of 16 bytes, and shared memory at a multiple of 128")


@instruction(f"cp.async.bulk.tensor.[1-5]d.{SHARED}.global(.tile)?.mbarrier::complete_tx::bytes")
@_for_each_thread
def load_box(block, target, source, address):
    box, shared, mbarrier = _Box(block, source, target), block.spaces["shared"], mbarrier_at(block, address)
    # What lies outside the tensor is zero, or NaN if the map asks for it.
    rows = np.full((len(box.inside), box.width), 0xFF if box.map["fill_mode"] else 0, np.uint8)
    if box.inside.any():
        rows[box.inside] = block.spaces["global"].load(*box.in_tensor, box.width)
    shared.store(*box.in_shared, rows)
    mbarrier.copies.append((mbarrier.phase, shared.hold(*box.in_shared, box.width, is_write=True)))
    mbarrier.advance(0, -rows.size)


@instruction(f"cp.async.bulk.tensor.[1-5]d.global.{SHARED}(.tile)?.bulk_group")
@_for_each_thread
def store_box(block, target, source):
    box, shared = _Box(block, target, source), block.spaces["shared"]
    if min(box.corner) < 0:
        raise Fault("a box that is stored cannot start before its tensor")
    rows = shared.load(*box.in_shared, box.width)
    if box.inside.any():
        block.spaces["global"].store(*box.in_tensor, rows[box.inside])
    block.unfinished["cp.async.bulk"][-1].append(shared.hold(*box.in_shared, box.width, is_write=False))
