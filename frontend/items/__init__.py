"""Resolves what a file declares: its imports, dims, constants, structs and function signatures."""
