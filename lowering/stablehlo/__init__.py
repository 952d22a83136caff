"""Lowers the `ss` dialect to StableHLO, which XLA and IREE compile. `entry.py` is the way in."""
