"""The `ssc` and `shapescript` commands. They exit with 1 if the program is wrong, and with 2 if the call is."""

from __future__ import annotations

import argparse
import copy
import json
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shapescript.api import install, load
from shapescript.frontend import program
from shapescript.frontend.diagnostics import CompileError, render
from shapescript.frontend.explain import explanations
from shapescript.lowering.toolchain import ToolError
from shapescript.runtime.errors import CHECK_ERRORS
from shapescript.runtime.settings import LEVELS, Checks

if TYPE_CHECKING:
    from shapescript.ahead_of_time import Targets

_STAGES = ("ss", "linalg", "fused", "kernels", "llvm", "asm", "triton", "ptx")


class _UsageError(Exception):
    pass


def _definition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got `{text}`")
    return name, value


def _add_defines(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-D",
        dest="define",
        metavar="NAME=VALUE",
        type=_definition,
        action="append",
        default=[],
        help="override a dim or a dtype",
    )


def _add_checks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checks", choices=LEVELS, default=Checks.checks, help="shape, dtype and device checks")
    parser.add_argument(
        "--value-checks",
        choices=LEVELS,
        default=Checks.value_checks,
        help="domain checks; `debug` is off under python -O",
    )


def _dispatch(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    options = parser.parse_args(arguments)
    command: Callable[[argparse.Namespace], int | None] = options.command
    try:
        return command(options) or 0
    except CompileError as error:
        print(render(error.diagnostics), file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"{parser.prog}: error: {error.filename}: {error.strerror}", file=sys.stderr)
    except (_UsageError, program.DefineError, ToolError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
    return 2


def _checked(options: argparse.Namespace) -> program.Module:
    checked = program.check(options.file, dict(options.define))
    if checked.diagnostics:
        print(render(checked.diagnostics), file=sys.stderr)
    return checked.main


def _prepared(output: Path, module: program.Module) -> Path:
    if output.is_dir():
        raise _UsageError(f"the output {output} is a folder")
    if output.exists() and any(output.samefile(path) for path in module.program.modules):
        raise _UsageError(f"the output {output} is a source file")
    output.parent.mkdir(parents=True, exist_ok=True)
    return output


def _targets(options: argparse.Namespace, module: program.Module) -> Targets:
    from shapescript.ahead_of_time import Targets
    from shapescript.lowering.cpu.target import family
    from shapescript.lowering.cuda.cubins import ARCHITECTURES, DEFAULT_ARCHITECTURES
    from shapescript.runtime import _core

    devices = [device for device in program.DEVICES if device in (options.target or module.devices)]
    if undeclared := [device for device in devices if device not in module.devices]:
        print(
            f"note: building for {undeclared[0]}, though {options.file} declares `devices {', '.join(module.devices)}`",
            file=sys.stderr,
        )
    asked = [_core.supported_cpus()[0] if name == "native" else name for name in options.arch]
    for name in (name for name in asked if name not in (*family(), *ARCHITECTURES)):
        raise _UsageError(f"unknown --arch `{name}`; choose from native, {', '.join([*family(), *ARCHITECTURES])}")
    gpus = [name for name in ARCHITECTURES if name in asked] or DEFAULT_ARCHITECTURES
    return Targets(devices, [name for name in family() if name in asked] or list(family()), gpus)


def _ssc(options: argparse.Namespace) -> None:
    module = _checked(options)
    from shapescript import ahead_of_time

    targets = _targets(options, module)
    if not options.emit:
        output = _prepared(options.output or Path(options.file).with_suffix(".ssx"), module)
        print(*ahead_of_time.build(module, targets, Checks(options.checks, options.value_checks), output), sep="\n")
    elif options.output:
        _prepared(options.output, module).write_text(
            ahead_of_time.emit(module, options.emit, targets), encoding="utf-8"
        )
    else:
        print(ahead_of_time.emit(module, options.emit, targets))


def ssc(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("ssc", description="Compiles a .ss file ahead of time, into one .ssx file.")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--target", choices=program.DEVICES, action="append", help="by default, what `devices` declares"
    )
    parser.add_argument("-o", dest="output", metavar="OUT", type=Path, help="by default, FILE with the suffix .ssx")
    _add_defines(parser)
    parser.add_argument("--arch", action="append", default=[], help="such as sm_90, x86-64-v3 or native")
    parser.add_argument("--emit", choices=_STAGES, help="print a stage instead")
    _add_checks(parser)
    parser.set_defaults(command=_ssc)
    return _dispatch(parser, arguments)


def _check(options: argparse.Namespace) -> int:
    # Two files may import the same third one.
    found = list(
        {(str(d.span), d.code): d for file in options.files for d in program.analyse(file).diagnostics}.values()
    )
    if options.format == "json":
        print(json.dumps([diagnostic.to_json() for diagnostic in found], indent=2))
    elif found:
        print(render(found), file=sys.stderr)
    return int(any(diagnostic.severity == "error" for diagnostic in found))


def _run(options: argparse.Namespace) -> int:
    script = Path(options.script)
    script.open().close()
    install(options.checks, options.value_checks)
    sys.argv, sys.path[0] = [options.script, *options.arguments], str(script.resolve().parent)
    try:
        runpy.run_path(options.script, run_name="__main__")
    except CompileError:
        raise
    except Exception as error:  # It is the script's own, so it is shown as Python would show it.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != options.script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _build(options: argparse.Namespace) -> None:
    from shapescript.frontend import to_torch

    module = _checked(options)
    text = to_torch.write(module, checks=options.checks, value_checks=options.value_checks)
    if options.output:
        _prepared(options.output, module).write_text(text, encoding="utf-8")
    else:
        print(text, end="")


def _bench(options: argparse.Namespace) -> int:
    functions = _checked(options).functions
    if options.function not in functions:
        raise _UsageError(
            f"{options.file} has no function `{options.function}`; it has {', '.join(functions) or 'none'}"
        )
    from shapescript import timing

    arguments = timing.random_arguments(functions[options.function], dict(options.sizes))
    with warnings.catch_warnings(action="ignore"):  # They have just been printed.
        ours, eager = (
            getattr(load(options.file, dict(options.define), backend=b), options.function) for b in ("native", "torch")
        )
    try:
        if timing.difference(ours(*copy.deepcopy(arguments)), eager(*copy.deepcopy(arguments))) > 1:
            print(
                "error: the results differ from eager PyTorch's by more than rounding, so nothing was timed",
                file=sys.stderr,
            )
            return 1
    except (*CHECK_ERRORS.values(), ImportError, MemoryError) as error:
        raise _UsageError(f"the call fails on random inputs of these sizes: {error}") from None
    compiled, baseline = timing.compare_speed([lambda: ours(*arguments), eager._unchecked(arguments)])
    print(
        f"ShapeScript {timing.show_time(compiled)}, eager PyTorch {timing.show_time(baseline)}: {baseline / compiled:.2f}x"
    )
    return 0


def _explain(options: argparse.Namespace) -> None:
    pages = explanations()
    if options.code.upper() not in pages:
        raise _UsageError(f"there is no code `{options.code}`; the codes are {', '.join(pages)}")
    print(pages[options.code.upper()])


def shapescript(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("shapescript", description="Checks, runs and explains ShapeScript programs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(function.__name__.lstrip("_"), help=summary, description=summary)
        added.set_defaults(command=function)
        return added

    check = command(_check, "report every error in .ss files")
    check.add_argument("files", metavar="FILE", nargs="+")
    check.add_argument("--format", choices=("text", "json"), default="text")
    run = command(_run, "run a Python script that imports .ss files")
    _add_checks(run)
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", metavar="ARG", nargs=argparse.REMAINDER)
    build = command(_build, "write a .ss file as PyTorch code")
    build.add_argument("file", metavar="FILE")
    build.add_argument("-o", dest="output", metavar="OUT.py", type=Path)
    _add_defines(build)
    _add_checks(build)
    bench = command(_bench, "time a function on random inputs, against eager PyTorch")
    bench.add_argument("file", metavar="FILE")
    bench.add_argument("function", metavar="FUNCTION")
    bench.add_argument("sizes", metavar="SIZE=N", type=_definition, nargs="*", help="each generic size, such as b=256")
    _add_defines(bench)
    command(_explain, "explain an error code").add_argument("code", metavar="CODE")
    return _dispatch(parser, arguments)
