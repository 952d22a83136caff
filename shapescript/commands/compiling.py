"""The `ssc` command, which compiles a file ahead of time."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shapescript.commands import terminal
from shapescript.commands.options import (
    UsageError,
    add_version,
    checked,
    described,
    dispatch,
    prepared,
    write_output,
)
from shapescript.flags import add_checks, add_defines, definition
from shapescript.frontend import program
from shapescript.runtime.atomic import write_whole
from shapescript.runtime.settings import Checks

if TYPE_CHECKING:
    from shapescript.ahead_of_time import Targets

_STAGES = ("ss", "linalg", "fused", "scheduled", "tiled", "kernels", "llvm", "asm", "triton", "ptx", "stablehlo")


def _size(text: str) -> tuple[str, int]:
    name, value = definition(text)
    if not value.isdecimal() or int(value) >= 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2^31, got `{value}`")
    return name, int(value)


def _targets(options: argparse.Namespace, module: program.Module) -> Targets:
    from shapescript.ahead_of_time import Targets
    from shapescript.lowering.cuda.cubins import DEFAULT_ARCHITECTURES
    from shapescript.lowering.native.target import CPUS, family
    from shapescript.runtime import _core
    from shapescript.runtime.abi import ARCHITECTURES

    devices = [device for device in program.DEVICES if device in (options.target or module.devices)]
    if undeclared := [device for device in devices if device not in module.devices]:
        declared = f"`devices {', '.join(module.devices)}`"
        terminal.say("note", f"building for {undeclared[0]}, though {options.file} declares {declared}")
    asked = [_core.supported_cpus()[0] if name == "native" else name for name in options.arch]
    for name in (name for name in asked if name not in (*CPUS, *ARCHITECTURES)):
        raise UsageError(f"unknown --arch `{name}`; choose from native, {', '.join([*CPUS, *ARCHITECTURES])}")
    gpus = [name for name in ARCHITECTURES if name in asked] or DEFAULT_ARCHITECTURES
    parameters = {p.name.text for function in module.functions.values() for p in function.syntax.parameters}
    for name in (name for name in options.frozen if name not in parameters):
        raise UsageError(f"--frozen takes a parameter's name, and no function of {options.file} has `{name}`")
    return Targets(
        devices, [name for name in CPUS if name in asked] or list(family()), gpus, options.grad, options.frozen
    )


def _build_c_library(options: argparse.Namespace, module: program.Module, targets: Targets) -> None:
    from shapescript.c_library import building
    from shapescript.lowering.native.target import CPUS

    for option, value in {
        "-o": options.output,
        "--emit": options.emit,
        "--grad": options.grad,
        "--frozen": options.frozen,
    }.items():
        if value:
            raise UsageError(f"--c-library cannot be given with {option}")
    if len({CPUS[cpu].architecture for cpu in targets.cpus}) > 1:
        raise UsageError(f"a C library is for one architecture, so it cannot hold {' and '.join(targets.cpus)}")
    if options.c_library.exists() and not options.c_library.is_dir():
        raise UsageError(f"--c-library takes a folder, and {options.c_library} is a file")
    options.c_library.mkdir(parents=True, exist_ok=True)
    with terminal.progress() as show:
        library = building.build(module, targets, options.value_checks != "off", options.c_library, show)
    for name, reason in library.left_out.items():
        terminal.say("note", f"`{name}` is left out of the library, because {reason}")
    write_output("".join(f"{line}\n" for line in library.lines), None)


def _emit_stablehlo(options: argparse.Namespace, module: program.Module) -> None:
    from shapescript import to_stablehlo

    for option, value in {"--grad": options.grad, "--frozen": options.frozen, "--c-library": options.c_library}.items():
        if value:
            raise UsageError(f"--emit stablehlo cannot be given with {option}")
    for name in (name for name in options.function if name not in module.functions):
        raise UsageError(f"{options.file} has no function `{name}`; choose from {', '.join(module.functions)}")
    functions = {name: module.functions[name] for name in options.function} or to_stablehlo.own_functions(module)
    generics = to_stablehlo.generic_names(functions)
    for name in (name for name, _ in options.size if name not in generics):
        raise UsageError(
            f"no function has the generic size `{name}`; they have {', '.join(sorted(generics)) or 'none'}"
        )
    output = options.output and prepared(options.output, module)
    data = to_stablehlo.export(module, functions, options.value_checks != "off", bool(output), dict(options.size))
    if output:
        write_whole(output, data)
    else:
        write_output(data.decode(), None)


def _compile(options: argparse.Namespace) -> None:
    module = checked(options)
    if options.emit == "stablehlo":
        return _emit_stablehlo(options, module)
    if options.function or options.size:
        raise UsageError(f"{'--function' if options.function else '--size'} goes with --emit stablehlo")
    from shapescript import ahead_of_time

    targets = _targets(options, module)
    if options.c_library:
        _build_c_library(options, module, targets)
    elif options.emit:
        output = options.output and prepared(options.output, module)
        write_output(ahead_of_time.emit(module, options.emit, targets) + "\n", output)
    else:
        output = prepared(options.output or Path(options.file).with_suffix(".ssx"), module)
        with terminal.progress() as show:
            lines = ahead_of_time.build(module, targets, Checks(options.checks, options.value_checks), output, show)
        write_output("".join(f"{line}\n" for line in lines), None)


def ssc(arguments: Sequence[str] | None = None) -> int:
    about = described(
        "Compiles a .ss file ahead of time, into one .ssx file. It needs no GPU.",
        "ssc model.ss                              # writes model.ssx",
        "ssc model.ss --target cuda --arch sm_90   # for one kind of GPU",
        "ssc model.ss -D Width=64 -o wide.ssx      # with another value of a dim",
        "ssc model.ss --c-library out              # writes out/libmodel.so and out/model.h",
        "ssc model.ss --emit kernels               # shows what was fused",
        "ssc model.ss --emit stablehlo -o model.bc # for XLA or IREE",
    )
    parser = argparse.ArgumentParser("ssc", **about)
    add_version(parser)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--target", choices=program.DEVICES, action="append", help="by default, what `devices` declares"
    )
    parser.add_argument("-o", dest="output", metavar="OUT", type=Path, help="by default, FILE with the suffix .ssx")
    parser.add_argument("--c-library", metavar="DIR", type=Path, help="write a library and its header for C instead")
    add_defines(parser)
    parser.add_argument("--arch", action="append", default=[], help="such as sm_90, x86-64-v3, aarch64 or native")
    parser.add_argument("--grad", action="store_true", help="add the backward kernels, for training")
    parser.add_argument(
        "--frozen",
        metavar="NAME",
        action="append",
        default=[],
        help="add CPU code for calls that freeze this parameter",
    )
    parser.add_argument("--emit", choices=_STAGES, help="print a stage instead")
    parser.add_argument(
        "--function", metavar="NAME", action="append", default=[], help="with --emit stablehlo, give only these"
    )
    parser.add_argument(
        "--size", metavar="NAME=N", type=_size, action="append", default=[], help="with --emit stablehlo, fix a generic"
    )
    add_checks(parser)
    parser.set_defaults(command=_compile)
    return dispatch(parser, arguments)
