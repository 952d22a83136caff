"""The command-line options that the commands share with the notebook's magic."""

from __future__ import annotations

import argparse

from shapescript.runtime.settings import LEVELS, Checks


def definition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got `{text}`")
    return name, value


def add_defines(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-D",
        dest="define",
        metavar="NAME=VALUE",
        type=definition,
        action="append",
        default=[],
        help="override a dim or a dtype",
    )


def add_checks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checks", choices=LEVELS, default=Checks.checks, help="shape, dtype and device checks")
    parser.add_argument(
        "--value-checks",
        choices=LEVELS,
        default=Checks.value_checks,
        help="domain checks; `debug` is off under python -O",
    )
