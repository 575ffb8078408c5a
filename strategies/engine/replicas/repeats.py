"""Writes that come in every update and are equal on all ranks, such as a clamp or a teacher's average.

Comparing their checksums each time would wait for the accelerator. After a few updates they are only summed up, on the
device, and the sums are compared when the replicas are checked.
"""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from fulmen.strategies.common.torch_private import norms

_UPDATES_TO_TRUST = 3
#: On these a checksum waits for nothing, so every write is compared at once.
DEVICES_WITHOUT_WAIT = {"cpu"}

#: A tensor's name, and how it is written.
WriteKind = tuple[str, Hashable]


class RepeatedWrites:
    """Every rank must make the same calls."""

    def __init__(self, device: torch.device) -> None:
        self.is_enabled = device.type not in DEVICES_WITHOUT_WAIT
        self.trusted: set[WriteKind] = set()
        #: The first and the last update of the unbroken series in which a kind of write has left the copies equal.
        self._series: dict[WriteKind, tuple[int, int]] = {}
        self._once_different: set[str] = set()
        #: Groups of parameters by name, each with the running sum of their norms' bits.
        self._sums: list[tuple[dict[str, Tensor], Tensor]] = []

    def note_equal(self, kinds: Iterable[WriteKind], update: int) -> list[str]:
        """Returns the names of the tensors that have their first trusted kind of write now."""
        if not self.is_enabled:
            return []
        known = {name for name, _ in self.trusted}
        for kind in kinds:
            first, last = self._series.get(kind, (update, update))
            first = first if update - last <= 1 else update
            self._series[kind] = first, update
            if update - first + 1 >= _UPDATES_TO_TRUST and kind[0] not in self._once_different:
                self.trusted.add(kind)
        return sorted({name for name, _ in self.trusted} - known)

    def note_different(self, name: str) -> None:
        self._once_different.add(name)
        self.trusted = {kind for kind in self.trusted if kind[0] != name}

    def start_summing(self, parameters: dict[str, Tensor]) -> None:
        """For parameters whose owner overwrites the other copies in each update, so that no difference would remain."""
        if parameters:
            device = next(iter(parameters.values())).device
            self._sums.append((parameters, torch.zeros(len(parameters), dtype=torch.int64, device=device)))

    def add_to_sums(self) -> None:
        for parameters, total in self._sums:
            total += norms([parameter.detach() for parameter in parameters.values()]).view(torch.int32)

    def sums(self) -> dict[str, int]:
        return {name: value for names, total in self._sums for name, value in zip(names, total.tolist(), strict=True)}
