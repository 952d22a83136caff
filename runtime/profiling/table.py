"""Shows a profile's JSON as text. The page words its figures with the same functions."""

from __future__ import annotations

from collections.abc import Sequence

from shapescript.runtime.errors import Json

NOTHING = "No compiled function was called."
HEADS = ("share", "time", "calls", "GFLOP/s", "of peak", "GB/s", "of peak")
_MOST_HOLDERS = 5


def show_seconds(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.1f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.2f} ms"
        if seconds < 1
        else f"{seconds:.2f} s"
    )


def show_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def show_lines(lines: Sequence[str]) -> str:
    """Names each file once, as in `model.ss:3,4 nn.ss:10`."""
    files: dict[str, list[int]] = {}
    for file, _, line in (each.rpartition(":") for each in lines):
        files.setdefault(file, []).append(int(line))
    return " ".join(f"{file}:{','.join(map(str, sorted(numbers)))}" for file, numbers in files.items())


def show_function(named: Json) -> str:
    return f"{named['function']}" + ("" if named["pass"] == "inference" else f" ({named['pass']})")


def show_origin(kernel: Json) -> str:
    """A kernel's lines, and those of the PyTorch model that it came from."""
    return ", from ".join(show_lines(lines) for lines in (kernel["lines"], kernel["python_lines"]) if lines)


def figures(kernel: Json, peaks: Json) -> list[str]:
    """There is one for each of `HEADS`."""
    own = peaks[kernel["device"]]
    rates = [x for key in ("gflops", "gbps") for x in (f"{kernel[key]:,.1f}", f"{kernel[key] / own[key]:.0%}")]
    return [f"{kernel['share']:.1%}", show_seconds(kernel["seconds"]), f"{kernel['calls']:,g}", *rates]


def summary(profile: Json) -> list[str]:
    inside = sum(kernel["seconds"] for kernel in profile["kernels"])
    lines = [
        f"{show_function(x)} on {x['device']}: {show_seconds(x['seconds'])} in {x['calls']:,g} call{'s' * (x['calls'] != 1)}"
        for x in profile["functions"]
    ]
    lines.append(f"The kernels take {show_seconds(inside)}, which is {inside / (profile['seconds'] or 1):.0%} of that.")
    peaks = profile["peaks"].items()
    return lines + [f"Peaks on {name}: {x['gflops']:,.0f} GFLOP/s and {x['gbps']:,.0f} GB/s." for name, x in peaks]


def table_of(profile: Json) -> str:
    if not profile["functions"]:
        return NOTHING
    has_several = len(profile["functions"]) > 1
    rows: list[tuple[str, ...]] = [(*HEADS, "lines", "called at", "ends because")]
    for kernel in profile["kernels"]:
        origin = f"{show_function(kernel)} " * has_several + show_origin(kernel)
        rows.append((*figures(kernel, profile["peaks"]), origin, show_lines(kernel["callers"]), kernel["reason"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join(
            x.rjust(n) if i < len(HEADS) else x.ljust(n) for i, (x, n) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    memory = [f"Peak memory, beyond the arguments: {show_bytes(profile['peak_bytes'])}"]
    memory += [f"{show_bytes(x['bytes']):>12}  {show_lines(x['lines'])}" for x in profile["memory"][:_MOST_HOLDERS]]
    return "\n".join([*summary(profile), "", *map(str.rstrip, table), "", *memory])
