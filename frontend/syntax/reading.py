"""Reads a file into source text, or says why it is not text."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import BinaryIO

from shapescript.frontend.diagnostics import error, limits
from shapescript.frontend.source import Source, Span


def read_stream(name: str, stream: BinaryIO) -> Source:
    """Decodes a file as UTF-8, or as UTF-16 if it has that byte order mark."""
    most = 4 * (limits.CHARACTERS.most + 2)  # The longest text that is allowed takes fewer bytes than this.
    data = stream.read(most)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    if len(data) == most:
        raise limits.CHARACTERS.exceeded(Span(Source(name, ""), 0, 0))
    try:
        source = Source(name, data.decode(encoding))
        at = source.text.find("\0")  # UTF-32, and UTF-16 with no mark, decode without an error.
    except UnicodeDecodeError:
        source = Source(name, data.decode("utf-8", "replace"))
        at = source.text.find("\ufffd")
    if at < 0:
        return source
    raise error("E0001", "this file is not UTF-8 text", Span(source, at, at + 1), help="save it as UTF-8")


def read_source(path: str | Path) -> Source:
    with Path(path).open("rb") as file:
        return read_stream(str(path), file)
