"""Loads compiled functions, checks each call, and runs it. It needs no part of the compiler."""
