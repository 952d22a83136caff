"""What can be typed at a place in a file."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from shapescript.editor.names import Cursor, Meaning, items
from shapescript.frontend import program
from shapescript.frontend.syntax.lexer import ITEM_KEYWORDS, KEYWORDS, SOFT_KEYWORDS
from shapescript.frontend.syntax.reading import import_folders


def _keywords(*words: str) -> list[Meaning]:
    return [Meaning(word, "keyword") for word in words]


def _importable(cursor: Cursor, module: str | None) -> list[Meaning]:
    own = Path(cursor.analysis.source.file)
    folders = import_folders(str(own))
    if module is None:
        names = {path.stem for folder in folders for path in folder.glob("*.ss")} - {own.stem}
        return [Meaning(name, "file") for name in sorted(names) if name.isidentifier()]
    for folder in folders:
        with contextlib.suppress(OSError):
            other = program.analyse(folder / f"{module}.ss", read=cursor.analysis.program.read)
            return list(items(other.main).values()) if other.modules else []
    return []


def completions(cursor: Cursor) -> list[Meaning]:
    if "#" in cursor.before:
        return []
    if not cursor.before:
        return _keywords(*ITEM_KEYWORDS)
    if cursor.before.startswith("devices "):
        return _keywords(*program.DEVICES)
    if importing := re.match(r"from\s+(?:(\w+)\s+import\b.*)?$", cursor.before):
        return _importable(cursor, importing[1])
    visible = list(cursor.visible().values())
    if cursor.is_field:
        return visible
    if cursor.is_over:
        return [each for each in visible if each.kind == "axis" or each.declaration.startswith("dim ")]
    if cursor.before.rstrip().endswith("|>"):
        return [each for each in visible if each.kind == "function"]
    return visible + _keywords(*sorted({*KEYWORDS, *SOFT_KEYWORDS} - {*ITEM_KEYWORDS, "import"}))
