"""What autograd, `torch.compile` and `torch.export` see of a call."""
