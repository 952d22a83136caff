"""From text to a typed tree, and from there to the `ss` dialect or to PyTorch. Only `to_ss` imports MLIR."""
