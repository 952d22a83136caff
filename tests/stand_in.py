"""The Python half of a stand-in CUDA driver. Its "device memory" is the CPU's, and it interprets what is launched."""

import ctypes
import functools
import re
import subprocess
import tempfile
from ctypes import c_char_p, c_int, c_int64, c_uint64
from dataclasses import dataclass
from pathlib import Path

import triton

from shapescript.runtime.cuda import interpreter

CUDA_HEADERS = Path(triton.__file__).parent / "backends/nvidia/include"
HOOK = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(c_uint64), c_int)
WAITS = {"cuStreamSynchronize", "cuCtxSynchronize", "cuMemcpyDtoHAsync_v2"}
NEEDS_CONTEXT = WAITS | {
    "cuMemAlloc_v2",
    "cuMemsetD8Async",
    "cuMemHostAlloc",
    "cuModuleLoadData",
    "cuLaunchKernel",
    "cuMemcpyDtoDAsync_v2",
}
FAILURE = 719
ALIVE = []  # The core never closes a driver, so its hook and its pinned memory must last as long as the process.


def build(folder):
    root, library = Path(__file__).parents[1], folder / "stand_in_driver.so"
    source = root / "tests/cuda/stand_in_driver.cpp"
    options = ["-std=gnu++17", "-shared", "-fPIC", f"-I{CUDA_HEADERS}", f"-I{root / 'runtime/core'}"]
    subprocess.run(["c++", *options, source, "-o", library], check=True)
    return library


@functools.cache
def declared(image):
    """The size of each parameter, and the threads in a block, as a cubin or a PTX file states them."""
    if not image.startswith(b"\x7fELF"):
        head = image.decode().partition(".entry")[2]
        bits = re.findall(r"\.param \.[a-z](\d+)", head.partition(")")[0])
        return [int(n) // 8 for n in bits], int(re.search(r"\.reqntid (\d+)", head)[1])
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(image)
        dump = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-elf", file.name], text=True)
    parameters = re.findall(r"Ordinal : (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", dump)
    threads = re.search(r"EIATTR_REQNTID.*?Value:\s*(\w+)", dump, re.S)[1]
    return [int(size, 16) for _, size in sorted(parameters, key=lambda pair: int(pair[0], 16))], int(threads, 16)


@dataclass
class Module:
    kernel: object
    image: bytes
    context: int
    shared_limit: int = 48 << 10


@dataclass(frozen=True)
class Launch:
    function: int
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    arguments: tuple


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class StandIn:
    """It records a misuse in `faults`, as an exception cannot pass through C."""

    def __init__(self, library):
        ALIVE.append(self)
        self.path = str(library)
        self.hook = HOOK(self.serve)
        ctypes.c_void_p.in_dll(ctypes.CDLL(self.path), "hook").value = ctypes.cast(self.hook, ctypes.c_void_p).value
        self.pinned, self.modules, self.contexts, self.capture_mode = [], [], [], 0
        self.name = ctypes.create_string_buffer(b"CUDA_ERROR_LAUNCH_FAILED")
        self.reset()

    def reset(self):
        self.calls, self.launches, self.faults, self.failing = [], [], [], None
        self.capability, self.shared_bytes, self.runs_kernels = 90, 227 << 10, True
        self.version, self.is_capturing = 13000, False
        self.offered = None  # the kernel and the image that the runtime has last handed to its core

    def serve(self, name, arguments, count):
        name = name.decode()
        self.calls.append(name)
        if name == self.failing:
            return FAILURE
        try:
            assert self.contexts or name not in NEEDS_CONTEXT, "no context is current"
            getattr(self, name)(*arguments[:count])
        except BaseException as error:
            self.faults.append(f"{name}: {error!r}")
            return FAILURE
        return 0

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        put(version, self.version, c_int)

    def cuGetErrorName(self, status, text):
        put(text, ctypes.addressof(self.name))

    def cuDeviceGet(self, device, ordinal):
        put(device, 100 + ordinal, c_int)

    def cuDeviceGetAttribute(self, value, which, device):
        assert device >= 100
        put(value, {16: 2, 75: self.capability // 10, 76: self.capability % 10, 97: self.shared_bytes}[which], c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, 1000 + device)

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()

    def cuCtxSynchronize(self):
        pass

    def cuStreamSynchronize(self, stream):
        assert stream == self.launches[-1].stream

    def cuThreadExchangeStreamCaptureMode(self, mode):
        asked = c_int.from_address(mode)
        asked.value, self.capture_mode = self.capture_mode, asked.value

    def cuMemHostAlloc(self, memory, count, flags):
        assert self.capture_mode == 2, "a capture of a CUDA graph would refuse this"
        self.pinned.append(ctypes.create_string_buffer(b"\x01" * count))
        put(memory, ctypes.addressof(self.pinned[-1]))

    def cuMemAlloc_v2(self, memory, count):
        assert not self.is_capturing, "a graph would share this with the stream that captures it"
        self.cuMemHostAlloc(memory, count, 0)

    def cuMemsetD8Async(self, memory, value, count, stream):
        assert stream == self.stream
        ctypes.memset(memory, value, count)

    def cuStreamIsCapturing(self, stream, status):
        put(status, self.is_capturing, c_int)

    def cuModuleLoadData(self, module, image):
        kernel, content = self.offered
        assert ctypes.string_at(image, len(content) + 1) == content + b"\0"
        self.modules.append(Module(kernel, content, self.contexts[-1]))
        put(module, len(self.modules))

    def cuModuleGetFunction(self, function, module, name):
        assert ctypes.string_at(name) in self.modules[module - 1].image
        put(function, module)

    def cuFuncSetAttribute(self, function, which, value):
        assert which == 8 and value <= self.shared_bytes
        self.modules[function - 1].shared_limit = value

    def cuMemcpyDtoHAsync_v2(self, into, source, count, stream):
        assert stream == self.launches[-1].stream
        ctypes.memmove(into, source, count)

    cuMemcpyDtoDAsync_v2 = cuMemcpyDtoHAsync_v2

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
        module = self.modules[function - 1]
        widths, threads = declared(module.image)
        assert module.context == self.contexts[-1] and shared_bytes <= module.shared_limit and not extra
        assert set(widths) == {8} and (bx, by, bz) == (threads, 1, 1) and gx > 0 and (gy, gz) == (1, 1)
        values = [c_int64.from_address(address).value for address in (c_uint64 * len(widths)).from_address(parameters)]
        self.launches.append(Launch(function, (gx, gy, gz), (bx, by, bz), shared_bytes, stream, tuple(values)))
        assert values[len(module.kernel.parameters) :] == [values[-7], 0]  # Triton's own scratch memory is ours.
        if self.runs_kernels:
            interpreter.interpret(module.kernel, values[:-2], gx)
