"""The launchers of CUDA kernels: on a GPU, or on the CPU under Triton's interpreter."""
