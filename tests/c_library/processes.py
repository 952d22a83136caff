"""Where a C library runs: in `server.c`, or in this process. Addresses are plain numbers in both."""

import ctypes
import struct
import subprocess
from pathlib import Path

from shapescript.lowering.native.target import own_architecture
from shapescript.lowering.native.tools import run_tool

STORE, READ, READ_TEXT, FIND, CALL, FORGET = range(6)


class Server:
    def __init__(self, folder, architecture=None, flags=()):
        architecture, program = architecture or own_architecture(), folder / "server"
        source = Path(__file__).with_name("server.c")
        run_tool("c++", architecture, "the test", "-xc", *flags, source, "-o", program, "-ldl")
        emulator = [f"qemu-{architecture}", "-L", f"/usr/{architecture}-linux-gnu"]
        command = [*emulator * (architecture != own_architecture()), program]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, request, first=0, second=0, data=b"", length=8):
        self.process.stdin.write(struct.pack("qqq", request, first, second) + data)
        self.process.stdin.flush()
        reply = self.process.stdout.read(length)
        assert len(reply) == length, f"the server has ended with {self.process.wait()}"
        return reply

    def number(self, *request, **data):
        return struct.unpack("q", self.ask(*request, **data))[0]

    def store(self, data):
        return self.number(STORE, len(data), data=data)

    def read(self, address, length):
        return self.ask(READ, address, length, length=length)

    def read_text(self, address):
        return self.process.stdout.read(self.number(READ_TEXT, address)).decode()

    def find(self, library, name):
        return self.number(FIND, *(self.store(f"{text}\0".encode()) for text in (library, name)))

    def call(self, function, *arguments):
        words, floats = ([x for x in arguments if isinstance(x, float) == is_float] for is_float in (False, True))
        data = struct.pack("40q8d", *words, *[0] * (40 - len(words)), *floats, *[0] * (8 - len(floats)))
        return self.number(CALL, function, data=data)

    def forget(self):
        self.ask(FORGET, length=0)

    def close(self):
        """A sanitizer reports leaks now, and changes the exit status."""
        self.process.communicate()
        assert self.process.returncode == 0


class ThisProcess:
    read = staticmethod(ctypes.string_at)

    def __init__(self):
        self.blocks = []

    def store(self, data):
        self.blocks.append(block := ctypes.create_string_buffer(data, len(data) + 64))
        return ctypes.addressof(block)

    def read_text(self, address):
        return ctypes.string_at(address).decode()

    def find(self, library, name):
        return ctypes.cast(ctypes.CDLL(str(library))[name], ctypes.c_void_p).value

    def call(self, function, *arguments):
        types = [ctypes.c_double if isinstance(x, float) else ctypes.c_int64 for x in arguments]
        return ctypes.CFUNCTYPE(ctypes.c_int64, *types)(function)(*arguments)

    def forget(self):
        self.blocks.clear()
