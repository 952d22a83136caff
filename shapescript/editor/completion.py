"""What can be typed at a place in a file."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from shapescript.editor.names import Cursor, Meaning, items
from shapescript.frontend import program
from shapescript.frontend.search import folders, package_folders
from shapescript.frontend.syntax.lexer import ITEM_KEYWORDS, KEYWORDS, SOFT_KEYWORDS


def _keywords(*words: str) -> list[Meaning]:
    return [Meaning(word, "keyword") for word in words]


def _files(cursor: Cursor, steps: list[str]) -> list[Meaning]:
    """Returns the files, and the folders with files in them, that can follow these steps of a dotted name."""
    own = Path(cursor.analysis.source.file)
    places = [folder.joinpath(*steps) for folder in folders(str(own), *cursor.analysis.roots)]
    places += [folder.joinpath(*steps[1:]) for first in steps[:1] for folder in package_folders(first)]
    names = {path.stem for place in places for path in place.glob("*.ss") if path != own}
    names |= {path.parent.name for place in places for path in place.glob("*/*.ss")}
    return [Meaning(name, "file") for name in sorted(names) if name.isidentifier()]


def _importable(cursor: Cursor, module: str) -> list[Meaning]:
    read, search = cursor.analysis.program.read, cursor.analysis.program.search
    for path in search(cursor.analysis.source.file, module):
        with contextlib.suppress(OSError):
            other = program.analyse(path, read=read, search=search)
            return list(items(other.main).values()) if other.modules else []
    return []


def completions(cursor: Cursor) -> list[Meaning]:
    if "#" in cursor.before:
        return []
    if not cursor.before:
        return _keywords(*ITEM_KEYWORDS)
    if cursor.before.startswith("devices "):
        return _keywords(*program.DEVICES)
    if naming := re.fullmatch(r"from\s+((?:\w+\.)*)", cursor.before):
        return _files(cursor, naming[1].split(".")[:-1])
    if importing := re.match(r"from\s+(\w+(?:\.\w+)*)\s+import\b", cursor.before):
        return _importable(cursor, importing[1])
    visible = list(cursor.visible().values())
    if cursor.is_field:
        return visible
    if cursor.is_over:
        return [each for each in visible if each.kind == "axis" or each.declaration.startswith("dim ")]
    if cursor.before.rstrip().endswith("|>"):
        return [each for each in visible if each.kind == "function"]
    return visible + _keywords(*sorted({*KEYWORDS, *SOFT_KEYWORDS} - {*ITEM_KEYWORDS, "import"}))
