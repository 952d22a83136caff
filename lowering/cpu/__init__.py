"""Vector code for CPUs, and the shared library that holds it."""
