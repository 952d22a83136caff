"""The table of ATen operators that are written directly. Importing a file adds its rules."""

from shapescript.importer.rules import elementwise, indexing, layers, making, reductions, shapes, sliding
from shapescript.importer.rules.registry import Step, find_rule

__all__ = ["Step", "elementwise", "find_rule", "indexing", "layers", "making", "reductions", "shapes", "sliding"]
