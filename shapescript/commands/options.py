"""What the two commands share: their help, their input and output, and how a failure becomes an exit status."""

from __future__ import annotations

import argparse
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shapescript.commands import terminal
from shapescript.frontend import program
from shapescript.frontend.diagnostics import CompileError
from shapescript.lowering.errors import InternalError, ToolError
from shapescript.runtime.atomic import write_whole

Command = Callable[[argparse.Namespace], int | None]


class UsageError(Exception):
    pass


class _Version(argparse.Action):
    """Looks the version up only when asked, as that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(parser.prog, version("shapescript"))
        parser.exit()


def described(summary: str, *examples: str) -> dict[str, Any]:
    """Gives the keywords for an `ArgumentParser` whose `--help` has this summary and these examples."""
    return {
        "description": summary,
        "epilog": "examples:\n" + textwrap.indent("\n".join(examples), "  "),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 20:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to a million, got `{text}`")
    return int(text)


def dispatch(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    options = parser.parse_args(arguments)
    command: Command = options.command
    try:
        status = command(options) or 0
        sys.stdout.flush()  # so that a closed pipe shows here
        return status
    except CompileError as error:
        terminal.report(error.diagnostics)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        terminal.say("error", f"{error.filename}: {error.strerror}" if error.filename else str(error), parser.prog)
    except (UsageError, program.DefineError, ToolError, InternalError) as error:
        terminal.say("error", str(error), parser.prog)
    return 2


def checked(options: argparse.Namespace) -> program.Module:
    found = program.check(options.file, dict(options.define))
    terminal.report(found.diagnostics)
    return found.main


def prepared(output: Path, module: program.Module) -> Path:
    """Refuses a bad output before any time is spent on it."""
    if output.is_dir():
        raise UsageError(f"the output {output} is a folder")
    if output.exists() and any(output.samefile(path) for path in module.program.modules):
        raise UsageError(f"the output {output} is a source file")
    output.parent.mkdir(parents=True, exist_ok=True)
    return output


def write_output(text: str, output: Path | None) -> None:
    """Writes to a file, or to standard output. Both get UTF-8, whatever the locale."""
    data = text.encode(errors="backslashreplace")
    if output:
        write_whole(output, data)
    else:
        sys.stdout.buffer.write(data)
