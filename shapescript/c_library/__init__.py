"""Builds a shared library and its header from a `.ss` file, for programs that have no Python.

The library has three parts: the object code of each function, generated C with the entry points and the tables that
describe them, and the C++ of `runtime/core`, which checks and runs a call just as it does for Python.
"""
