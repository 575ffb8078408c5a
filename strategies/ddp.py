"""Data parallelism on torch's DistributedDataParallel: every process holds the whole model."""

from collections.abc import Callable
from typing import Any

from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.placements.base import ReplicatedPlacement
from fulmen.strategies.engine.reducers.ddp import DDPReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.steppers.base import Stepper


class DDPStrategy(DistributedStrategy):
    """Averages gradients over the processes while the backward pass runs.

    A step may use any part of the module, or none: `find_unused_parameters` and `static_graph` are accepted and
    needless.
    """

    label = "ddp"

    def __init__(
        self,
        *,
        bucket_cap_mb: float | None = None,
        gradient_as_bucket_view: bool = True,
        ddp_comm_state: object = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        find_unused_parameters: bool = True,
        static_graph: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.ddp_options: dict[str, Any] = {
            "bucket_cap_mb": bucket_cap_mb,
            "gradient_as_bucket_view": gradient_as_bucket_view,
        }
        self._comm_state = ddp_comm_state
        self._comm_hook = ddp_comm_wrapper(ddp_comm_hook) if ddp_comm_wrapper and ddp_comm_hook else ddp_comm_hook

    def _build_parts(self, run: RunState) -> Parts:
        reducer = DDPReducer(run, self.ddp_options, self._comm_hook, self._comm_state)
        return Parts(ReplicatedPlacement(run), reducer, Stepper(run))
