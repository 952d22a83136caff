"""Says where an import is looked for. It imports little, as a warm start asks it too."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path

# This folder holds `std`, the standard library.
LIBRARY = Path(__file__).with_name("library")
# A search takes the importing file and a dotted name. It gives the files that the name may mean, the first choice first.
Search = Callable[[str, str], Iterator[Path]]


def folders(importer: str, *roots: Path) -> list[Path]:
    """Returns the folders that a file's imports start from. `roots` has the folder of the program's main file."""
    beside_target = [Path(os.path.realpath(importer)).parent] if os.path.islink(importer) else []
    shared = [Path(entry).absolute() for entry in os.environ.get("SHAPESCRIPT_PATH", "").split(os.pathsep) if entry]
    return list(dict.fromkeys([Path(importer).parent, *beside_target, *roots, *shared, LIBRARY]))


def package_folders(name: str) -> list[Path]:
    """Returns the folders of the installed Python package of this top-level name. None of its code is run."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            return [Path(folder).absolute() for folder in spec.submodule_search_locations or ()]
    return []


def search_from(*roots: Path) -> Search:
    def search(importer: str, name: str) -> Iterator[Path]:
        steps = f"{name.replace('.', '/')}.ss".split("/")
        # The standard library has only `std`, so it is not worth naming in an error about anything else.
        yield from (
            folder.joinpath(*steps) for folder in folders(importer, *roots) if folder != LIBRARY or steps[0] == "std"
        )
        if len(steps) > 1:
            yield from (folder.joinpath(*steps[1:]) for folder in package_folders(steps[0]))

    return search
