"""Steppers: which tensors the optimizer steps on this rank, and where its state is."""
