"""The `kernel` dialect, and how a code generator reads one of its kernels."""
