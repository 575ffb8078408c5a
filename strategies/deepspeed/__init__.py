"""DeepSpeed's settings, carried out by Fulmen's own strategies. Nothing here imports DeepSpeed."""

from fulmen.strategies.deepspeed.strategy import DeepSpeedStrategy

__all__ = ["DeepSpeedStrategy"]
