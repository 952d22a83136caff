"""Turns the typed tree into the `ss` dialect, into PyTorch code, and into the interface that the runtime reads."""
