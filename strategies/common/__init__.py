"""Helpers that know neither ranks nor strategies."""
