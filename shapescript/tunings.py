"""Keeps what `shapescript tune` has found in the cache, for `load` and `ssc`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shapescript import cache
from shapescript.runtime.errors import Json
from shapescript.runtime.settings import Checks
from shapescript.runtime.ssx.artifact import Artifact, Key
from shapescript.runtime.ssx.compiled import Compiled


def _inputs(interface: Json, key: Key) -> object:
    """What a tuning depends on: the files' text but not their paths, and the dims, which `-D` may have changed."""
    values = {
        name: value.get("dtype") if isinstance(value, dict) else value for name, value in interface["values"].items()
    }
    return ["tunings", list(interface["sources"].values()), values, key]


def find(interface: Json, key: Key) -> list[Json]:
    """Gives an entry's tunings. Each is as in `Compiled.tunings`, with the `choices` that it was made for."""
    found = cache.find(_inputs(interface, key))
    return list(found.interface["tunings"]) if found else []


def keep(interface: Json, key: Key, tuning: Json) -> bool:
    """Stores a tuning, in the place of an older one for the same sizes. Says whether the cache has taken it."""
    same = ("architecture", "sizes", "choices")
    others = [old for old in find(interface, key) if any(old[name] != tuning[name] for name in same)]
    cache.keep(_inputs(interface, key), Artifact({"tunings": [*others, tuning]}, Checks(), {}))
    return tuning in find(interface, key)


def attached(code: Compiled, found: Sequence[Json]) -> Compiled:
    """Gives the code with those tunings that were made for its choices.

    Code for training differs with the gradients that are wanted, so some may have been made for other code.
    """
    choices = [choice["candidates"] for choice in code.choices]
    fitting = [tuning for tuning in found if tuning["choices"] == choices]
    return replace(code, tunings=[{k: v for k, v in tuning.items() if k != "choices"} for tuning in fitting])
