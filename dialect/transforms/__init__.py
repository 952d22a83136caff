"""Passes from an `ss` function to an `ss` function. Those for derivatives are in `autodiff`."""
