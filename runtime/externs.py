"""Calls the Python function behind an `extern`, and checks what it returns."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from shapescript.runtime.arguments import Checker
from shapescript.runtime.errors import Json, raise_at
from shapescript.runtime.values import Leaf, Subject, as_object, flatten, leaf_types, nest


def call_extern(described: Json, values: Sequence[Any], device: torch.device) -> tuple[list[int], list[Any]]:
    """`values` are the arguments' leaves. Gives the result's fresh sizes, and its leaves."""
    try:
        function, problem = pkgutil.resolve_name(described["extern"]), None
    except (ImportError, AttributeError) as error:
        problem = error
    if problem:
        raise_at(ImportError, described["where"], f"cannot find `{described['extern']}`: {problem}")
    subject, checker, rest = Subject(described["where"], "the result of ", ""), Checker([device.type]), iter(values)
    types = [leaf for p in described["parameters"] for leaf in leaf_types(p["type"])]
    checker.check(
        [Leaf(type_, value, subject, "") for type_, value in zip(types, values, strict=True)], described["generics"]
    )
    result = function(*(nest(p["type"], rest, as_object) for p in described["parameters"]))
    leaves: list[Leaf] = []
    if leaf_types(described["result"]):
        flatten(Leaf(described["result"], result, subject, described["name"]), leaves)
    checker.check(leaves, described["fresh"])
    return [checker.sizes[name] for name in described["fresh"]], [leaf.value for leaf in leaves]
