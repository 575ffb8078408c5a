"""Describing a module: its layers, their sizes, and running it on its example input."""
