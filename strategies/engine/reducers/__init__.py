"""Reducers: what happens to the gradients during and after a backward pass."""
