"""Hardware: launching, collectives, placement, precision and gradient reduction."""

import importlib
from typing import TYPE_CHECKING, Any

from fulmen.strategies.base import Strategy
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.fsdp import FSDPStrategy
from fulmen.strategies.offload import OffloadStrategy
from fulmen.strategies.sharded import ShardedStrategy

if TYPE_CHECKING:
    from fulmen.strategies.deepspeed.strategy import DeepSpeedStrategy
else:

    def __getattr__(name: str) -> Any:
        """DeepSpeedStrategy is imported on first use."""
        if name != "DeepSpeedStrategy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("fulmen.strategies.deepspeed.strategy").DeepSpeedStrategy

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "DDPStrategy",
    "DeepSpeedStrategy",
    "DistributedStrategy",
    "FSDPStrategy",
    "OffloadStrategy",
    "ShardedStrategy",
    "Strategy",
]
