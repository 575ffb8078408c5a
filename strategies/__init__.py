"""Hardware: launching, collectives, placement, precision and gradient reduction."""

import importlib
from typing import TYPE_CHECKING, Any

from fulmen.strategies.base import Strategy
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.distributed import DistributedStrategy

#: The strategies that are imported on first use, each with its module.
_LAZY = {
    "DeepSpeedStrategy": "fulmen.strategies.deepspeed.strategy",
    "FSDPStrategy": "fulmen.strategies.fsdp",
    "OffloadStrategy": "fulmen.strategies.offload",
    "ShardedStrategy": "fulmen.strategies.sharded",
}

if TYPE_CHECKING:
    from fulmen.strategies.deepspeed.strategy import DeepSpeedStrategy
    from fulmen.strategies.fsdp import FSDPStrategy
    from fulmen.strategies.offload import OffloadStrategy
    from fulmen.strategies.sharded import ShardedStrategy
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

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
