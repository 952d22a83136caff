"""Which architecture's code can serve a GPU, and which driver that code needs."""

from __future__ import annotations

import re
from collections.abc import Collection

from shapescript.runtime.abi import ARCHITECTURES

_OLDEST = 80
_FIRST_EXCLUSIVE = 90  # From here on, Triton builds for one architecture alone, as `sm_90a`.
_INTEGRATED = 87  # It shares no cubins with the other GPUs of its generation.
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


def choose_architecture(built: Collection[str], capability: int) -> tuple[str, bool] | None:
    """Gives the best of `built` whose code can serve a GPU, and whether the driver must compile its PTX."""

    def has_cubin(number: int) -> bool:
        return number == capability or (number // 10 == capability // 10 and _INTEGRATED not in (number, capability))

    numbers = {int(name.removeprefix("sm_")) for name in built}
    usable = [n for n in numbers if n == capability or n < min(capability, _FIRST_EXCLUSIVE)]
    best = max(usable, key=lambda number: (has_cubin(number), number), default=None)
    return None if best is None else (f"sm_{best}", not has_cubin(best))


def needed_driver(ptx: str, from_ptx: bool) -> int:
    """The CUDA version that a driver must support, as 1000 * major + 10 * minor. A cubin needs only the major one."""
    version = re.search(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    assert version
    major, minor = int(version[1]) + 4, int(version[2])
    minor += major == 12 and minor > 5  # CUDA 12.5 and 12.6 share PTX 8.5.
    minor += major == 12 and minor == 7  # There is no CUDA 12.7.
    return 1000 * major + 10 * minor * from_ptx


def show_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def show_requirement(needed: int) -> str:
    release = _FIRST_DRIVERS.get(needed // 1000) if needed % 1000 == 0 else None
    return f"this code needs a driver for CUDA {show_version(needed)}" + (
        f" (release {release} or later)" if release else ""
    )


def lends_ptx(architecture: str) -> bool:
    """Whether the driver can compile its PTX for later GPUs."""
    return int(architecture.removeprefix("sm_")) < _FIRST_EXCLUSIVE


def why_not_served(built: Collection[str], capability: int) -> str:
    """For a GPU that none of `built` serves. The words follow "this GPU is sm_75, and"."""
    if not (best := choose_architecture(ARCHITECTURES, capability)):
        return f"kernels need sm_{_OLDEST} or later"
    return f"the code is for {', '.join(sorted(built))}; build it with `ssc --target cuda --arch {best[0]}`"
