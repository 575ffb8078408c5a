"""The whole copies of split weights that the user's code works on, and how writes to them get back to the parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh

from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import torch_private
from fulmen.strategies.common.checksum import checksum
from fulmen.strategies.common.errors import ConfigurationError

#: The number of a weight, and whether its gradient is meant.
Key = tuple[int, bool]
_MERGE = "the merging of writes to split weights"


@dataclass
class _Copy:
    values: Tensor
    #: That of the values when they last matched the parts.
    checksum: int | None
    #: The other ranks may not have made the same write.
    is_unmerged: bool = False
    #: Its address has been read, as safetensors does, and a number keeps no memory alive.
    is_addressed: bool = False

    @property
    def is_used(self) -> bool:
        return self.is_addressed or torch_private.tensors_sharing_memory(self.values) > 1


class SplitWeights:
    """Those of one module, and this rank's whole copies of them."""

    def __init__(self, mesh: Mesh, device_mesh: DeviceMesh, device: torch.device, kept_in: Any) -> None:
        self.mesh, self.device_mesh, self.device = mesh, device_mesh, device
        #: All that a later run needs, to go on with the module as it is.
        self.kept_in = kept_in
        #: Each SplitWeight adds itself.
        self.weights: list[Any] = []
        self.copies: dict[Key, _Copy] = {}
        #: During a run, one rank can ask for a weight alone.
        self._requests: RequestChannel | None = None
        #: One of the module's steps is running, and so all peers are at the same place.
        self.in_step = False

    def connect(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._requests = RequestChannel(mesh.tensor)
        self._requests.handlers["whole"] = self._gather

    def disconnect(self) -> None:
        if self._requests is not None:
            self._requests.close()
            self._requests = None

    def require_peers(self, use: str) -> None:
        """A rank that comes alone gets an error here, and does not wait for good."""
        try:
            self.mesh.tensor.gather(None, use)
        except RuntimeError as error:  # The others are somewhere else, or have ended.
            raise ConfigurationError(
                f"Only some of the ranks came to {use}, which needs all that hold a part of it. Run that code on every "
                "rank, and keep only the printing or saving for rank 0; or load a checkpoint into a new module."
            ) from error

    def whole(self, key: Key) -> Tensor:
        if key not in self.copies:
            for other in [other for other, copy in self.copies.items() if not (copy.is_used or copy.is_unmerged)]:
                self._write_back(other)
            fetched: list[Tensor] = []
            if self._requests is None:
                self.require_peers(f"a use of {self.weights[key[0]].name}")
                fetched.append(self._gather(key))
            else:
                self._requests.request(("whole", key), lambda: fetched.append(self._gather(key)))
            self.copies[key] = _Copy(fetched[0], checksum(fetched[0]))
        return self.copies[key].values

    def _gather(self, key: Key) -> Tensor:
        weight = self.weights[key[0]]
        with torch_private.plain_computation():
            part = weight.held(is_gradient=key[1])
            return weight.gather(torch.zeros_like(weight.part) if part is None else part.detach())

    def assign(self, key: Key, values: Tensor) -> None:
        """As `weight.data = values`: views of the old values keep them."""
        self.copies[key] = _Copy(values.detach().to(self.device), None)
        self._write_back(key, keeps_used=True)

    def write_back(self, keeps_used: bool = False) -> None:
        """Give this rank's parts what was written to its copies, and free those. This does not ask the peers."""
        for key in list(self.copies):
            self._write_back(key, keeps_used)

    def _write_back(self, key: Key, keeps_used: bool = False) -> None:
        copy = self.copies[key]
        if (present := checksum(copy.values)) != copy.checksum:
            self.weights[key[0]].write(copy.values, is_gradient=key[1])
            copy.checksum, copy.is_unmerged = present, not key[1]
        if not (copy.is_unmerged or (keeps_used and copy.is_used)):
            del self.copies[key]

    def forget_copies(self) -> None:
        """The parts are about to change."""
        self.write_back()
        self.copies.clear()

    def merge_writes(self) -> None:
        """Where the ranks have written differently, the first of them counts. Every rank must call this."""
        self.write_back()
        world = self.mesh.world
        by_rank = world.gather_if_any({key: copy.checksum for key, copy in self.copies.items()}, _MERGE)
        for key in sorted(set().union(*by_rank)):
            checksums, weight = [written.get(key) for written in by_rank], self.weights[key[0]]
            if len(set(checksums)) > 1:
                writer = next(rank for rank, written in enumerate(by_rank) if key in written)
                values = self.copies[key].values if writer == world.rank else weight.part.new_empty(weight.shape)
                world.broadcast_tensors([values], writer)
                weight.write(values, is_gradient=False)
        self.copies.clear()
