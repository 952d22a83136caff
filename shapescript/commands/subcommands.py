"""`shapescript`, and each of its commands."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from shapescript.api import install
from shapescript.commands import measuring, terminal
from shapescript.commands.options import (
    Command,
    UsageError,
    add_version,
    checked,
    described,
    dispatch,
    positive,
    prepared,
    write_output,
)
from shapescript.flags import add_checks, add_defines
from shapescript.frontend import program
from shapescript.frontend.diagnostics import CompileError, Diagnostic, Failure
from shapescript.frontend.diagnostics.explain import explanations
from shapescript.frontend.syntax.reading import read_stream
from shapescript.importer.errors import UnsupportedError
from shapescript.runtime.abi import ARCHITECTURES
from shapescript.slow_loops import slow_loops


def _diagnostics(file: str) -> list[Diagnostic]:
    found = program.analyse(file)
    has_errors = any(diagnostic.severity == "error" for diagnostic in found.diagnostics)
    return [*found.diagnostics, *([] if has_errors else slow_loops(found))]


def _check(options: argparse.Namespace) -> int:
    # Two files may import the same third one.
    found = list({(str(d.span), d.code): d for file in options.files for d in _diagnostics(file)}.values())
    if options.format == "json":
        import json

        print(json.dumps([diagnostic.to_json() for diagnostic in found], indent=2))
    else:
        terminal.report(found)
    return int(any(diagnostic.severity == "error" for diagnostic in found))


def _run(options: argparse.Namespace) -> int:
    import runpy
    import traceback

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
    from shapescript.frontend.emit import to_torch

    module = checked(options)
    text = to_torch.write(module, checks=options.checks, value_checks=options.value_checks)
    write_output(text, options.output and prepared(options.output, module))


def _import(options: argparse.Namespace) -> int:
    import zipfile

    output = options.output or options.file.with_suffix(".ss")
    if output.suffix != ".ss" or output.is_dir():
        raise UsageError(f"the output {output} must be a file whose name ends in .ss")
    problem = f"{options.file} is not a program from `torch.export.save`"
    with options.file.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise UsageError(problem)

    import torch

    from shapescript.importer.exported import import_program

    try:
        exported = torch.export.load(options.file)
    except Exception as error:  # PyTorch raises many kinds, for a damaged file or an operator that it does not know.
        raise UsageError(f"{problem}, or PyTorch cannot load it: {error}") from None
    try:
        import_program(exported).save(output)
    except UnsupportedError as error:
        terminal.say("error", str(error))
        return 1
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from shapescript import doctor

    return int(not doctor.examine())


def _explain(options: argparse.Namespace) -> None:
    pages = explanations()
    if options.code.upper() not in pages:
        raise UsageError(f"there is no code `{options.code}`; the codes are {', '.join(pages)}")
    write_output(pages[options.code.upper()] + "\n", None)


def _format_file(name: str, is_check: bool) -> bool:
    """Formats a file, or only checks that it is formatted. Gives False if the check fails."""
    from shapescript.frontend.formatter import format_source

    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        text = format_source(read_stream("<stdin>" if name == "-" else name, io.BytesIO(data)))
    except Failure as failure:
        raise failure.as_error() from None
    is_formatted = text.encode() == data
    if is_check and not is_formatted:
        terminal.say("error", f"{name} is not formatted; run `shapescript fmt` on it")
    elif not is_check and (name == "-" or not is_formatted):
        write_output(text, None if name == "-" else Path(name))
    return is_formatted or not is_check


def _fmt(options: argparse.Namespace) -> int:
    status = 0
    for name in options.files:
        try:
            status |= not _format_file(name, options.check)
        except CompileError as error:
            terminal.report(error.diagnostics)
            status = 1
    return status


def _lsp(options: argparse.Namespace) -> None:
    from shapescript.editor.server import serve

    serve()


def shapescript(arguments: Sequence[str] | None = None) -> int:
    about = described(
        "Checks, runs, formats and explains ShapeScript programs. `ssc` compiles them ahead of time.",
        "shapescript check model.ss",
        "shapescript explain E0404",
        "shapescript run train.py",
        "shapescript bench --help",
    )
    parser = argparse.ArgumentParser("shapescript", **about)
    add_version(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Command, summary: str, *examples: str) -> argparse.ArgumentParser:
        name = function.__name__.lstrip("_")
        about = described(
            f"{summary[0].upper()}{summary[1:]}.", *(f"shapescript {name} {each}".rstrip() for each in examples)
        )
        added = commands.add_parser(name, help=summary, **about)
        added.set_defaults(command=function)
        return added

    check = command(_check, "report every error in .ss files", "model.ss", "--format json *.ss")
    check.add_argument("files", metavar="FILE", nargs="+")
    check.add_argument("--format", choices=("text", "json"), default="text", help="`json` is for tools")
    run = command(_run, "run a Python script that imports .ss files", "train.py", "--value-checks off train.py --fast")
    add_checks(run)
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", metavar="ARG", nargs=argparse.REMAINDER, help="passed to the script")
    build = command(_build, "write a .ss file as PyTorch code", "model.ss -o model_torch.py")
    build.add_argument("file", metavar="FILE")
    build.add_argument("-o", dest="output", metavar="OUT.py", type=Path, help="by default, standard output")
    add_defines(build)
    add_checks(build)
    about_import = "write a program from torch.export as a .ss file, with its weights beside it"
    importing = command(_import, about_import, "model.pt2 -o model.ss")
    importing.add_argument("file", metavar="FILE", type=Path)
    importing.add_argument(
        "-o", dest="output", metavar="OUT.ss", type=Path, help="by default, FILE with the suffix .ss"
    )
    about_bench = "time a function on random inputs, against eager PyTorch"
    bench = command(measuring.bench, about_bench, "model.ss forward b=256")
    profile = command(
        measuring.profile,
        "show where a function's time and memory go, by source line",
        "model.ss forward b=256",
        "model.ss forward --inputs batch.safetensors --grad --html profile.html",
    )
    for each in (bench, profile):
        measuring.add_call(each)
        each.add_argument("--inputs", type=Path, metavar="FILE", help="safetensors with arguments, under their names")
    profile.add_argument("--grad", action="store_true", help="for a forward and a backward pass")
    profile.add_argument("--device", choices=program.DEVICES, help="by default, a GPU if there is one")
    profile.add_argument("--format", choices=("text", "json"), default="text", help="`json` is for tools")
    profile.add_argument("--html", type=Path, metavar="OUT", help="also write a page with the source and a roofline")
    launches = command(
        measuring.launches,
        "list the CUDA kernels that one call would launch; it needs no GPU",
        "model.ss forward b=256",
        "model.ss forward b=256 --grad --arch sm_80 --format json",
    )
    launches.add_argument("--arch", choices=ARCHITECTURES, default="sm_90", metavar="NAME", help="by default, sm_90")
    launches.add_argument("--multiprocessors", type=positive, metavar="N", help="by default, 132 for sm_90, and so on")
    launches.add_argument("--format", choices=("text", "json"), default="text", help="`json` is for tools")
    tune = command(measuring.tune, "time each kernel's candidates here, and keep the best", "model.ss forward b=256")
    tune.add_argument("--device", choices=program.DEVICES, help="by default, a GPU if there is one")
    for each in (launches, tune):
        measuring.add_call(each)
        each.add_argument("--grad", action="store_true", help="for a forward and a backward pass")
        each.add_argument("--tf32", action="store_true", help="as where PyTorch allows tf32")
    command(_doctor, "show the versions in use, and check each device against PyTorch", "")
    command(_explain, "explain an error code", "E0404").add_argument("code", metavar="CODE")
    fmt = command(_fmt, "give .ss files the one layout", "model.ss", "--check *.ss")
    fmt.add_argument("files", metavar="FILE", nargs="+", help="`-` formats standard input to standard output")
    fmt.add_argument("--check", action="store_true", help="change nothing, and fail if a file would change")
    lsp = command(_lsp, "serve an editor over standard input and output", "--stdio")
    lsp.add_argument("--stdio", action="store_true", help="the default, which some editors ask for")
    return dispatch(parser, arguments)
