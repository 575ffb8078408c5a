"""Hardware: launching, collectives, placement, precision and gradient reduction."""

from fulmen.strategies.base import Strategy
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.fsdp import FSDPStrategy
from fulmen.strategies.offload import OffloadStrategy
from fulmen.strategies.sharded import ShardedStrategy

__all__ = ["DDPStrategy", "DistributedStrategy", "FSDPStrategy", "OffloadStrategy", "ShardedStrategy", "Strategy"]
