"""Tensors that rest in host memory or on disk, and load themselves when they are used."""
