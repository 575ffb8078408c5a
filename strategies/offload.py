"""Offload: weights, gradients and optimizer state rest in host memory or on disk, and a few blocks are loaded."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from fulmen.strategies.base import Strategy
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common.blocks import Policy
from fulmen.strategies.common.errors import ConfigurationError, require_int
from fulmen.strategies.engine.options import OffloadOptions
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.placements.offload import OffloadPlacement
from fulmen.strategies.engine.placements.offload_memory import OffloadMemory
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.reducers.offload import OffloadReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.steppers.offload import OffloadStepper

#: What was meant as a kind of memory or as an address, and would become a folder of that name.
_NO_FOLDER = r"|CPU|host|disk|nvme|cuda(:\d+)?|\w+://.*"


class OffloadStrategy(Strategy):
    """Trains on one device a model that does not fit on it. `to` is "cpu" for host memory, or a folder.

    As many bytes as `resident_blocks` of the largest of the `blocks` stay loaded, the next block's among them.
    `offload_activations` also sends what the backward pass needs to the store. With `micro_batches`, each block runs
    on that many pieces of the batch in turn, and again in the backward pass.
    """

    def __init__(
        self,
        to: str | os.PathLike[str] = "cpu",
        *,
        blocks: Policy = "auto",
        resident_blocks: int = 3,
        offload_activations: bool = False,
        micro_batches: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(to, str | os.PathLike) or (isinstance(to, str) and re.fullmatch(_NO_FOLDER, to)):
            raise ConfigurationError(f"to={to!r} is not valid. Give 'cpu' for host memory, or the path of a folder.")
        if to != "cpu" and not hasattr(os, "preadv"):
            raise ConfigurationError("Offloading to a folder needs Linux or macOS. On Windows, use to='cpu' or WSL.")
        require_int("resident_blocks", resident_blocks, 0)
        require_int("micro_batches", micro_batches, 1)
        self.folder = None if to == "cpu" else Path(to).expanduser().absolute()
        self.blocks = blocks
        self.resident_blocks = resident_blocks
        self.offload_activations = offload_activations
        self.micro_batches = micro_batches
        self.saves_folders = self.folder is not None
        self.streams_checkpoints = self.folder is not None

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        if hardware.world_size > 1:
            raise ConfigurationError(
                f"OffloadStrategy runs on one device, but {hardware.world_size} were asked for. Use devices=1, or "
                "strategy='zero2_offload' or 'fsdp_offload'."
            )
        super().configure(hardware, precision)

    @property
    def label(self) -> str:  # type: ignore[override]
        return "offload" if self.folder is None else "offload to disk"

    @property
    def offloading(self) -> OffloadOptions:  # type: ignore[override]
        return OffloadOptions(
            self.folder, self.blocks, self.resident_blocks, self.offload_activations, self.micro_batches
        )

    @cached_property
    def _between_runs(self) -> OffloadMemory:
        return OffloadMemory()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Each parameter goes to the store as soon as its layer registers it."""
        memory = self._between_runs
        memory.open(self.offloading, self.device, self.precision.weight_dtype)
        with super().building(), memory.building():
            yield

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        # Not through `super`, which would add a frame to every traceback from a step.
        with self._parts.placement.forward_pass(), self.precision.forward_context(self.device):
            return step(*args)

    def _build_parts(self, run: RunState) -> Parts:
        placement = OffloadPlacement(run, self.offloading, self._between_runs)
        return Parts(placement, OffloadReducer(run, placement), OffloadStepper(run, placement))
