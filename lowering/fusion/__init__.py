"""Decides which linalg ops share a kernel, and puts each such group in an untiled `kernel.fused` op."""
