"""The launchers of CUDA kernels: on a GPU, under Triton's interpreter, or only on paper."""
