"""The way from the arguments of a Python call to compiled code, and back."""
