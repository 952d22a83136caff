"""Turns a file into a syntax tree: reads its text, cuts that into tokens, and parses them."""
