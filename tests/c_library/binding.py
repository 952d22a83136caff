"""Calls a C library with Python's values, laid out as its header says. It checks and converts nothing."""

import ctypes
import math
import struct
from dataclasses import dataclass

import torch

from shapescript.runtime import errors, values
from shapescript.runtime.ssx.specs import LeafSpec, ListSpec, NumberSpec, StructSpec, TensorSpec

ERRORS = [None, *errors.CHECK_ERRORS.values(), errors.ArtifactError, MemoryError, OSError]
CPU, CUDA = (1, 0), (2, 0)
DL_TENSOR, CONTEXT = struct.Struct("qiiiBBHqqQ"), struct.Struct("i4q?Q")
CODES = {
    **{
        getattr(torch, f"{kind}{bits}"): (code, bits)
        for code, kind in enumerate(["int", "uint"])
        for bits in (8, 16, 32, 64)
    },
    **{getattr(torch, f"float{bits}"): (2, bits) for bits in (16, 32, 64)},
    torch.bfloat16: (4, 16),
    torch.complex64: (5, 64),
    torch.bool: (6, 8),
}
DTYPES = {code: dtype for dtype, code in CODES.items()}


@dataclass
class Described:
    """A tensor whose `DLTensor` differs from the usual one."""

    tensor: torch.Tensor
    device: tuple | None = None
    shape: tuple | None = None
    strides: tuple | None = None
    data: int | None = None
    byte_offset: int = 0


def c_type(spec):
    if isinstance(spec, NumberSpec):
        return {"float": ctypes.c_double, "bool": ctypes.c_bool}.get(spec.kind, ctypes.c_int64)
    if isinstance(spec, TensorSpec):
        return ctypes.c_int64
    members = [ctypes.c_int64] * 2 if isinstance(spec, ListSpec) else map(c_type, spec.members)
    return type("CStruct", (ctypes.Structure,), {"_fields_": [(f"_{i}", each) for i, each in enumerate(members)]})


def offsets(spec):
    own = c_type(spec)
    return [getattr(own, name).offset for name, _ in own._fields_]


def bytes_of(tensor):
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def tensor_of(data, dtype, shape):
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


class Binding:
    def __init__(self, library, process, device=CPU):
        self.declarations, self.path, self.process, self.device = library.declarations, library.path, process, device
        self.context = None  # the fields of an `ss_context`
        self.stored = {}  # each tensor of the call under way, and where its copy is

    def run(self, name, *arguments):
        return self.process.call(self.process.find(self.path, name), *arguments)

    def check(self, status):
        if error := ERRORS[status & 0xFFFFFFFF]:
            raise error(self.process.read_text(self.run(self.declarations.last_error)))

    def store_tensor(self, value):
        if value is None:
            return 0
        given = value if isinstance(value, Described) else Described(value)
        tensor, store = given.tensor, self.process.store
        if id(tensor) not in self.stored:
            self.stored[id(tensor)] = tensor, store(bytes_of(tensor))
        data, shape = self.stored[id(tensor)][1] if given.data is None else given.data, given.shape or tensor.shape
        sizes, strides = (store(struct.pack(f"{len(x)}q", *x)) if x else 0 for x in (shape, given.strides))
        head = data, *(given.device or self.device), len(shape), *CODES[tensor.dtype], 1
        return store(DL_TENSOR.pack(*head, sizes, strides, given.byte_offset))

    def packed(self, spec, value):
        if isinstance(spec, LeafSpec):
            return bytes(c_type(spec)(self.store_tensor(value) if isinstance(spec, TensorSpec) else value))
        if isinstance(spec, ListSpec):
            return struct.pack(
                "qq", len(value), self.process.store(b"".join(self.packed(spec.element, x) for x in value))
            )
        parts = values.fields(value, spec.fields, spec.text, spec.optional) if isinstance(spec, StructSpec) else value
        data = bytearray(ctypes.sizeof(c_type(spec)))
        for offset, member, part in zip(offsets(spec), spec.members, parts, strict=True):
            piece = self.packed(member, part)
            data[offset : offset + len(piece)] = piece
        return bytes(data)

    def leaves_at(self, spec, address, has_lengths):
        """Reads what the library has made. The leaves of a result have no lengths of lists."""
        read = self.process.read
        if isinstance(spec, ListSpec):
            length, items = struct.unpack("qq", read(address, 16))
            yield from [length] * has_lengths
            for i in range(length):
                yield from self.leaves_at(spec.element, items + i * ctypes.sizeof(c_type(spec.element)), has_lengths)
        elif not isinstance(spec, LeafSpec):
            for offset, member in zip(offsets(spec), spec.members, strict=True):
                yield from self.leaves_at(member, address + offset, has_lengths)
        else:
            value = c_type(spec).from_buffer_copy(read(address, ctypes.sizeof(c_type(spec)))).value
            yield (self.tensor_at(value) if value else None) if isinstance(spec, TensorSpec) else value

    def tensor_at(self, address):
        data, *device, rank, code, bits, _, sizes, strides, _ = DL_TENSOR.unpack(
            self.process.read(address, DL_TENSOR.size)
        )
        shape, strides = (struct.unpack(f"{rank}q", self.process.read(at, 8 * rank)) for at in (sizes, strides))
        tensor = tensor_of(self.process.read(data, math.prod(shape) * bits // 8), DTYPES[code, bits], shape)
        assert tuple(device) == self.device and strides == torch.empty(shape, device="meta").stride()
        return tensor

    def taken(self, spec, address, has_lengths=False):
        """Gives the leaves of a result, and frees it."""
        leaves = list(self.leaves_at(spec, address, has_lengths))
        if isinstance(spec, TensorSpec):
            (tensor,) = struct.unpack("q", self.process.read(address, 8))
            (deleter,) = struct.unpack("q", self.process.read(tensor + DL_TENSOR.size + 8, 8))
            self.process.call(deleter, tensor)
        elif not isinstance(spec, NumberSpec):
            own = self.declarations.struct_of(spec)
            self.run(next(name for name, freed in self.declarations.freers.items() if freed is own), address)
        return leaves

    def store_context(self):
        return self.process.store(CONTEXT.pack(*self.context)) if self.context else 0

    def call_for_leaves(self, name, *arguments):
        function, store, passed = self.declarations.functions[name], self.process.store, []
        self.process.forget()
        self.stored = {}
        for p, value in zip(function.spec.parameters, arguments, strict=True):
            if isinstance(p.spec, LeafSpec):
                passed.append(self.store_tensor(value) if isinstance(p.spec, TensorSpec) else value)
            else:
                passed.append(0 if value is None else store(self.packed(p.spec, value)))
        places = [store(bytes(ctypes.sizeof(c_type(spec)))) for spec in function.results]
        status = self.run(function.name, self.store_context(), *passed, *places)
        for tensor, address in self.stored.values():
            if (data := self.process.read(address, tensor.nbytes)) != bytes_of(tensor):
                tensor.copy_(tensor_of(data, tensor.dtype, tensor.shape))
        self.check(status)
        return [leaf for spec, place in zip(function.results, places, strict=True) for leaf in self.taken(spec, place)]

    def call(self, name, *arguments):
        result = self.declarations.functions[name].spec.result
        return values.nest(result, iter(self.call_for_leaves(name, *arguments)), values.struct_class)

    def load(self, name, path, prefix=""):
        loader = next(loader for loader in self.declarations.loaders if loader.struct.__name__ == name)
        spec, texts = loader.struct.spec, [self.process.store(f"{text}\0".encode()) for text in (path, prefix)]
        place, device = self.process.store(bytes(ctypes.sizeof(c_type(spec)))), self.device[0] | self.device[1] << 32
        self.check(self.run(loader.name, self.store_context(), *texts, device, place))
        return values.nest(spec, iter(self.taken(spec, place, has_lengths=True)), values.struct_class)
