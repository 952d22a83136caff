"""The host program, which evaluates sizes, runs loops and checks, and launches kernels on any target."""
