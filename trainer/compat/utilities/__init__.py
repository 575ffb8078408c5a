"""The helpers and types that code imports from Lightning's `utilities`. paths.py says under which names."""
