"""Reverse-mode gradients, as passes from `ss` to `ss`. `passes.py` is the way in."""
