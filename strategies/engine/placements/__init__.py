"""Placements: where the module's weights are during a run, and how they get there and back."""
