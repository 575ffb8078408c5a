"""Hardware: launching, collectives, placement, precision and gradient reduction."""

from fulmen.strategies.base import Strategy
from fulmen.strategies.ddp import DDPStrategy

__all__ = ["DDPStrategy", "Strategy"]
