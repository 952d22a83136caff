"""Puts the emulator in the place of Triton's interpreter, under `backend="cuda-interpreter"`."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

from cubin_checks import check_cubin

from ptx import grid
from shapescript.runtime.cuda import interpreter


@dataclass
class Emulator:
    architecture: str
    tf32: bool
    launches: list = field(default_factory=list)  # each kernel that has run, its `DeviceCode` and its number of blocks

    def code(self, kernel):
        return check_cubin(kernel, self.architecture)

    def offers(self, kernel):
        return (self.tf32 or not kernel.is_tf32) and self.code(kernel) is not None

    def interpret(self, kernel, arguments, programs):
        if any(value % multiple for value, multiple in zip(arguments, kernel.multiples, strict=True)):
            raise RuntimeError("a kernel was given arguments that are not aligned as it was promised")
        code = self.code(kernel)
        self.launches.append((kernel, code, programs))
        grid.run(code, arguments, programs)


@contextlib.contextmanager
def emulating(architecture="sm_90", multiprocessors=132, tf32=False):
    """With 132 multiprocessors the host takes the plans that it would on an H100."""
    emulator, launcher = Emulator(architecture, tf32), interpreter.Interpreter
    with (
        mock.patch.object(interpreter, "interpret", emulator.interpret),
        mock.patch.object(launcher, "offers", lambda self, number: emulator.offers(self.kernels[number].triton)),
        mock.patch.object(launcher, "workers", multiprocessors),
    ):
        yield emulator
