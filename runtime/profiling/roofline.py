"""Draws a roofline plot: each kernel's rate of arithmetic against its arithmetic for each byte, under the peaks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from shapescript.runtime.errors import Json
from shapescript.runtime.profiling.markup import element
from shapescript.runtime.profiling.table import show_origin

_WIDTH, _HEIGHT = 560, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 540, 16, 314  # the edges of the plot
_MOST_NUMBERED = 6  # Only the slowest kernels show their numbers.


class _LogAxis(NamedTuple):
    low: int  # the power of ten at `start`
    high: int
    start: float
    end: float

    @staticmethod
    def around(values: Sequence[float], start: float, end: float) -> _LogAxis:
        return _LogAxis(math.floor(math.log10(min(values) / 1.5)), math.ceil(math.log10(max(values) * 1.5)), start, end)

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (math.log10(value) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1)]


def roofline(kernels: Sequence[tuple[int, Json]], peaks: Json) -> Element:
    """Each kernel comes with its number in the table. One that does no arithmetic on floats has no place here."""
    points = [(n, x, x["flops"] / x["bytes"]) for n, x in kernels if x["gflops"] > 0 and x["bytes"] > 0]
    ridge, top = peaks["gflops"] / peaks["gbps"], peaks["gflops"]
    across = _LogAxis.around([ridge / 4, ridge * 4, *(ratio for *_, ratio in points)], _LEFT, _RIGHT)
    up = _LogAxis.around([top / 4, top, *(x["gflops"] for _, x, _ in points)], _BOTTOM, _TOP)
    label = "Each kernel's GFLOP/s against its FLOPs for each byte"
    plot = element("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=label)

    def text(words: str, x: float, y: float, anchor: str = "middle", **attributes: object) -> Element:
        return element("text", words, x=x, y=y, text_anchor=anchor, **attributes)

    for tick in across.ticks:
        plot.append(element("path", d=f"M{across.at(tick)} {_TOP}V{_BOTTOM}", class_="grid"))
        plot.append(text(f"{tick:,g}", across.at(tick), _BOTTOM + 18))
    for tick in up.ticks:
        plot.append(element("path", d=f"M{_LEFT} {up.at(tick)}H{_RIGHT}", class_="grid"))
        plot.append(text(f"{tick:,g}", _LEFT - 7, up.at(tick) + 4, "end"))
    plot.append(text("FLOPs for each byte", (_LEFT + _RIGHT) / 2, _HEIGHT - 6))
    plot.append(text("GFLOP/s", -(_TOP + _BOTTOM) / 2, 12, transform="rotate(-90)"))
    first = max(across.ticks[0], up.ticks[0] / peaks["gbps"])  # where the slope of the memory's peak enters the plot
    roof = f"M{across.at(first)} {up.at(first * peaks['gbps'])}L{across.at(ridge)} {up.at(top)}H{_RIGHT}"
    plot.append(element("path", d=roof, class_="roof"))
    plot.append(text(f"The peaks are {top:,.0f} GFLOP/s and {peaks['gbps']:,.0f} GB/s", _LEFT + 6, _TOP + 16, "start"))
    numbered, numbers = list[tuple[float, float]](), list[Element]()
    for number, kernel, ratio in points:
        x, y, radius = across.at(ratio), up.at(kernel["gflops"]), round(3 + 15 * math.sqrt(kernel["share"]), 1)
        title = element("title", f"{number}. {show_origin(kernel)}: {kernel['share']:.1%} of the time")
        plot.append(element("a", element("circle", title, cx=x, cy=y, r=radius), href=f"#kernel{number}"))
        if number <= _MOST_NUMBERED and radius > 6 and all(math.dist((x, y), other) > 12 for other in numbered):
            numbered.append((x, y))
            numbers.append(text(str(number), x, y + 4, class_="number"))
    plot.extend(numbers)  # They lie above all the circles.
    return plot
