"""Writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

DRAFT = re.compile(r"\.[0-9a-f]{16}\.tmp")  # the name of a file that is still being written


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives a name to write to. That file takes the target's place if the block ends well, and is deleted if not."""
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        yield draft
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(path: Path, data: bytes) -> None:
    """If the write fails, the old file stays. A link is followed, and the old file's permissions are kept."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    try:
        with replacing(target) as draft:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):
                shutil.copymode(target, draft)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
