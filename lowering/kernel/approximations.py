"""Minimax fits for f32 that both targets use, each within a few units in the last place."""

from __future__ import annotations

from typing import NamedTuple


class Saturating(NamedTuple):
    """An odd function that levels off at 1: `x * above(s) / below(s)`, clamped, where `s` is x² up to `limit`².

    Past `limit` the quotient grows with x, so the clamp is reached. The constant coefficients come first.
    """

    limit: float
    above: tuple[float, ...]
    below: tuple[float, ...]


ERF = Saturating(
    3.8,
    (1.12837899, 0.289362669, 0.0638024956, 0.00746424589, 0.000271480385),
    (1, 0.589768171, 0.153164133, 0.0224407408, 0.0018807248, 1.62222095e-05),
)
TANH = Saturating(
    8.6,
    (1, 0.134068742, 0.00352640077, 2.11223687e-05, 1.40824561e-08),
    (1, 0.467401952, 0.0259938966, 0.0003336269, 8.07063032e-07),
)
