"""Weights that are whole on every rank: noticing writes to them, merging those, and warning when the copies differ."""
