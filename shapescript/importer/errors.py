"""What the importer says about operators that it cannot write. Importing this does not load PyTorch."""

from __future__ import annotations

from collections.abc import Iterable


class UnsupportedError(NotImplementedError):
    """A model uses operators that ShapeScript lacks. `problems` has a line for each, with its place in the model."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n  ".join(["this cannot be written in ShapeScript:", *self.problems])


class FallbackWarning(UserWarning):
    """An operator of a compiled model runs in PyTorch."""
