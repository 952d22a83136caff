"""Decides which buffer each tensor lives in, and verifies that no live value is overwritten."""
