"""Checkpoints on disk. The functions here take and return dicts."""
