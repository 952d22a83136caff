"""Reverse-mode differentiation, from `ss` to `ss`.

There are three ways in. `entries.py` splits a function in two for PyTorch's autograd. `pullback.py` emits a gradient in
the middle of a function, for `grad(f)`. `functions.py` has the passes from one whole function to another.
"""
