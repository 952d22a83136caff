"""Kernels as Triton source, and their PTX and cubins."""
