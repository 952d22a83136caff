"""The `.ssx` file, and the types that its manifest is read into."""
