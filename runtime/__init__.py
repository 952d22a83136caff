"""Loads compiled functions, checks each call, and runs it. It needs no part of the compiler.

Each line below imports only from the lines under it.

| Where | Job |
|---|---|
| `native.py`, `eager.py` | The functions that users call, which run compiled code or PyTorch code |
| `pytorch/`, `weights/` | Autograd and the `torch.library` operators; saving and loading a struct's tensors |
| `call/` | Checks and converts the arguments, enters compiled code, and serves its externs |
| `cuda/`, `values.py` | The launchers of CUDA kernels; taking structs and lists apart, and putting them together |
| `ssx/` | The `.ssx` file, and the types that its manifest is read into |
| `core/` | The C++ that checks a call and serves compiled code: for Python in `python/`, and for C libraries in `c/` |
"""
