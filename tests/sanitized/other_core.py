"""A pytest plugin that swaps in the core at `OTHER_CORE`, and puts every result against a guard page."""

import importlib.util
import os
import sys

import pytest
from guarded import guard_new_tensors

import shapescript.runtime

NAME = "shapescript.runtime._core"
assert NAME not in sys.modules
spec = importlib.util.spec_from_file_location(NAME, os.environ["OTHER_CORE"])
sys.modules[NAME] = shapescript.runtime._core = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])


@pytest.fixture(autouse=True)
def guarded_results(monkeypatch):
    if "GUARD_RESULTS" in os.environ:
        guard_new_tensors(monkeypatch)
