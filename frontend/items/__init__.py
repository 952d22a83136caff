"""Resolves what a file declares: its dims, constants, structs and function signatures."""
