"""The settings that say which of a call's checks are made."""

from __future__ import annotations

from dataclasses import dataclass

LEVELS = ("always", "debug", "off")


@dataclass(frozen=True)
class Checks:
    """`checks` covers shapes, dtypes and devices, and `value_checks` the domains. "debug" is off under `python -O`."""

    checks: str = "always"
    value_checks: str = "debug"

    def __post_init__(self) -> None:
        for name, level in vars(self).items():
            if level not in LEVELS:
                raise ValueError(f"`{name}` must be one of {', '.join(map(repr, LEVELS))}, not {level!r}")

    @property
    def shapes(self) -> bool:
        return _is_on(self.checks)

    @property
    def values(self) -> bool:
        return _is_on(self.value_checks)


def _is_on(level: str) -> bool:
    return level == "always" or (level == "debug" and __debug__)
