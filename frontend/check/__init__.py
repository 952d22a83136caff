"""Checks each function's body, and turns it into the typed tree."""
