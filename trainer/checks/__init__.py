"""Mistakes in the user's arguments and hooks, found before the first step."""
