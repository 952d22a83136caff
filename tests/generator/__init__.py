"""Makes random well-typed programs, compares the backends on them, and shrinks those on which they differ."""

from generator import expressions, statements
from generator.writer import generate

__all__ = ["expressions", "generate", "statements"]
