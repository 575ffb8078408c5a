"""Averages of weights. Nothing here knows about callbacks or the Trainer."""
