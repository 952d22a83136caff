"""The `%%shapescript` cell of IPython and Jupyter."""

from __future__ import annotations

import hashlib
from typing import Any

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from shapescript import api
from shapescript.flags import add_checks, add_defines
from shapescript.frontend.diagnostics import CompileError, coloured, plain, render

_parser = MagicArgumentParser("%%shapescript")
add_defines(_parser)
add_checks(_parser)
_parser.add_argument("--backend", default="native")


def _run_cell(line: str, cell: str) -> None:
    """Defines the cell's functions, dims, constants and structs in the notebook.

    Options: -D NAME=VALUE, --backend, --checks and --value-checks, as for `shapescript.load`.
    """
    shell, options = get_ipython(), _parser.parse_argstring(line)
    # A name from the text keeps each cell's lines apart in tracebacks, and finds its code in the cache again.
    name = f"cell_{hashlib.sha256(cell.encode()).hexdigest()[:8]}"
    settings = {key: getattr(options, key) for key in ("checks", "value_checks", "backend")}
    try:
        module = api.compile("\n" + cell, name, dict(options.define), **settings)  # The cell's first line is the magic.
    except CompileError as error:
        shown = render(error.diagnostics, plain if shell.colors.lower() == "nocolor" else coloured)
        vars(error)["_render_traceback_"] = lambda: [shown]  # IPython shows this in place of our Python frames.
        raise
    except ValueError as error:
        raise UsageError(str(error)) from None
    shell.push({key: value for key, value in vars(module).items() if not key.startswith("__")})


def register(shell: Any) -> None:
    shell.register_magic_function(_run_cell, "cell", "shapescript")
