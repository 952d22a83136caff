"""Turns PyTorch's graphs into ShapeScript source, which is then compiled like any other.

`rules/` says how each ATen operator is written, and `decompositions.py` has PyTorch break the others down.
`backend.py` is the way in from `torch.compile`, and `exported.py` the way in from `torch.export`.
"""
