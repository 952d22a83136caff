"""Low-level code for the processor at hand, which the host program and the CPU's kernels are both made of."""
