"""The error for a tool that compilation needs and cannot use."""


class ToolError(RuntimeError):
    """The linker, LLVM or Triton is missing, or has failed."""
