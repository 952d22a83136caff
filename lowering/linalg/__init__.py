"""From the `ss` dialect to linalg on tensors, and the means to make and read that IR."""
