"""Post-hoc EMA: power-function averages, their snapshots on disk, and any other width from those."""
