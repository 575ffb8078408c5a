"""What a replay after a fault needs, as far as it can be kept for almost nothing. `checks/faults/` does the replay."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies import Strategy
from fulmen.strategies.common.tree import map_batch

_MOST_RECORDS = 1024
#: Earlier batches stay in memory within these limits. A tensor from a loader's worker keeps a file open.
_MOST_BYTES = 32 * 2**20
_MOST_TENSORS = 256
_KEPT_VALUES = 1024


@dataclass(slots=True)
class BatchRecord:
    """One of this rank's training batches. Every rank has a record of each."""

    #: The update that it belongs to, counted from 1, and its `batch_idx`.
    step: int
    index: int
    #: The samples' indices in the data set, where the sampler tells them.
    indices: list[Any] | None
    #: None once it has been dropped. On the CPU it is what the step got, and otherwise what the loader gave.
    data: Any
    #: False for a filler.
    is_real: bool
    #: The states of torch's generators before the step, by the type of device.
    random_state: dict[str, Tensor]
    has_bad_loss: bool = False


class RecentBatches:
    """The batches since the last check that found nothing."""

    def __init__(self, device: torch.device) -> None:
        self.records: deque[BatchRecord] = deque(maxlen=_MOST_RECORDS)
        self._device = device
        self._is_cpu = device.type == "cpu"
        self._accelerator = getattr(torch, device.type) if device.type in ("cuda", "mps") else None
        #: How many of the newest records keep their data.
        self._with_data = 0

    def add(self, step: int, batch: Any, loaded: Any, micro_batches: int) -> None:
        """`batch` is the RankBatch, on the device, and `loaded` what it held before that."""
        random_state = {"torch": torch.default_generator.get_state()}
        if self._accelerator is not None:
            random_state[self._device.type] = self._accelerator.get_rng_state(self._device)
        records, data = self.records, batch.data if self._is_cpu else loaded
        if not (batch.index and self._with_data):
            self._measure(data, micro_batches)
        records.append(BatchRecord(step, batch.index, batch.indices, data, not batch.is_filler, random_state))
        if len(records) > self._with_data and not (old := records[-self._with_data - 1]).has_bad_loss:
            old.data = None

    def forget_before(self, step: int) -> None:
        while len(self.records) > 1 and self.records[0].step < step:
            self.records.popleft()

    def _measure(self, data: Any, micro_batches: int) -> None:
        sizes: list[int] = []

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor

        map_batch(data, Tensor, note)
        count = min(_MOST_BYTES // max(1, sum(sizes)), _MOST_TENSORS // len(sizes)) if sizes else 2
        if self._is_cpu:  # Here a fault shows by the next update.
            count = min(count, 2 * micro_batches)
        count = max(1, count)
        for record in list(self.records)[:-count] if count < self._with_data else ():
            record.data = None
        self._with_data = count


class WeightExcerpts:
    """The first values of this rank's share of each weight. They stand in for weights that an update has spoiled."""

    def __init__(self, strategy: Strategy, parameters: list[Tensor], step: int) -> None:
        self.step = step
        parts = zip(parameters, strategy.local_parts(parameters), strict=True)
        self.values = {parameter: _first_values(part) for parameter, part in parts if not part.is_sparse}

    def differs_from(self, earlier: "WeightExcerpts") -> bool:
        common = self.values.keys() & earlier.values.keys()
        return not all(torch.equal(self.values[parameter], earlier.values[parameter]) for parameter in common)


def _first_values(part: Tensor) -> Tensor:
    values = part.reshape(-1)[:_KEPT_VALUES]
    return torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(values)
