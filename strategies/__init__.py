"""Hardware: launching, collectives, placement, precision and gradient reduction."""

from typing import TYPE_CHECKING

from fulmen.strategies.base import Strategy
from fulmen.strategies.common.members import lazy_exports
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.distributed import DistributedStrategy

#: The strategies that are imported on first use, each with its module.
_LAZY = {
    "DeepSpeedStrategy": "fulmen.strategies.deepspeed.strategy",
    "FSDPStrategy": "fulmen.strategies.fsdp",
    "ModelParallelStrategy": "fulmen.strategies.model_parallel",
    "OffloadStrategy": "fulmen.strategies.offload",
    "ShardedStrategy": "fulmen.strategies.sharded",
}

if TYPE_CHECKING:
    from fulmen.strategies.deepspeed.strategy import DeepSpeedStrategy
    from fulmen.strategies.fsdp import FSDPStrategy
    from fulmen.strategies.model_parallel import ModelParallelStrategy
    from fulmen.strategies.offload import OffloadStrategy
    from fulmen.strategies.sharded import ShardedStrategy
else:
    __getattr__, __dir__ = lazy_exports(__name__, _LAZY)

__all__ = [
    "DDPStrategy",
    "DeepSpeedStrategy",
    "DistributedStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "OffloadStrategy",
    "ShardedStrategy",
    "Strategy",
]
