"""The parts of a bitonic sorting network that do not depend on what it sorts.

Triton deals a block's lanes out to its threads in turn. So two lanes less than 32 apart are in one warp, and two that
are a multiple of the threads apart are in one thread, where an exchange is cheapest. The network compares near ranks
most often, so it keeps consecutive ranks in one thread, and transposes them at the end.
"""

from __future__ import annotations

WARPS = 4
THREADS = 32 * WARPS

PARTNER = f"""
@triton.jit
def _partner(x, apart: tl.constexpr):
    if apart >= 32 and apart < {THREADS}:  # Between warps, a sum would pass through shared memory twice.
        return tl.gather(x, tl.arange(0, x.numel) ^ apart, 0)
    else:
        pairs = tl.reshape(x, [x.numel // (2 * apart), 2, apart])
        return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)
"""


def _shape(size: int) -> tuple[int, int]:
    """The lanes of each thread, and the threads."""
    threads = min(THREADS, size // 2)
    return size // threads, threads


def rank_of(lane: str, size: int) -> str:
    each, threads = _shape(size)
    return f"{lane} % {threads} * {each} + {lane} // {threads}"


def by_rank(block: str, size: int) -> str:
    return f"tl.reshape(tl.trans(tl.reshape({block}, {list(_shape(size))})), [{size}])"


def sorting(size: int, levels: str, rank: str, invert: str, exchange: str) -> str:
    """Sorts runs of `2 ** levels` lanes, in which `rank` counts.

    `invert` must reverse the order of the lanes where `turns` is negative, so that every exchange is a rising one.
    `exchange` must order the lanes that are `{apart}` apart. Levels share their code, which keeps it quick to compile.
    """
    each, threads = _shape(size)
    lines = [
        f"changes = {rank} >> 1 ^ {rank} >> 1 << 1",
        f"for level in range(1, {levels} + 1):",
        "    turns = changes << (32 - level)",
        f"    {invert}",
    ]
    for bit in reversed(range(size.bit_length() - 1)):
        apart = threads << bit if 1 << bit < each else (1 << bit) // each
        lines += [f"    if level > {bit}:", f"        {exchange.format(apart=apart)}"]
    return "\n".join(lines)
