"""A row of a plan, and the running count of bytes from which it is read."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, get_args

Part = Literal["parameters", "gradients", "optimizer", "ema", "activations", "buffers", "host", "disk"]


@dataclass(frozen=True)
class Footprint:
    """Bytes on the device of the fullest rank. Each part is at its largest, and `peak` is the most at one time."""

    parameters: int
    gradients: int
    optimizer: int
    ema: int
    activations: int
    buffers: int
    peak: int
    #: What the rank keeps beside an accelerator, and on disk.
    host: int
    disk: int
    #: For one update: what the rank sends to others, and what it moves to and from the host or the disk.
    traffic: int
    offload_traffic: int

    @property
    def model_state(self) -> int:
        """What the ZeRO paper counts."""
        return self.parameters + self.gradients + self.optimizer


class MemoryCounter:
    """Follows one rank's allocations, and keeps the largest size of each part and of all together."""

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._current: Counter[Part] = Counter()
        self._largest: Counter[Part] = Counter()
        #: All that is on the device, but for activations.
        self._device_bytes = 0
        self._activation_bytes = 0
        self._peak = 0

    def set_activations(self, current: int, peak: int) -> None:
        """The step's tensors take `current` bytes, and took at most `peak` since the last call."""
        self._activation_bytes = current
        self._largest["activations"] = max(self._largest["activations"], peak)
        self._peak = max(self._peak, self._device_bytes + peak)

    def allocate(self, part: Part, nbytes: float, on_host: bool = False) -> None:
        part = self._change(part, round(nbytes), on_host)
        if nbytes:
            self._largest[part] = max(self._largest[part], self._current[part])
            self._peak = max(self._peak, self._device_bytes + self._activation_bytes)

    def free(self, part: Part, nbytes: float, on_host: bool = False) -> None:
        self._change(part, -round(nbytes), on_host)

    def allocate_briefly(self, nbytes: float, on_host: bool = False) -> None:
        """A buffer that is freed again before anything else happens."""
        self.allocate("buffers", nbytes, on_host)
        self.free("buffers", nbytes, on_host)

    def keep_gradient(self, part: Part, nbytes: int) -> None:
        """A gradient that autograd has made stays. The trace counts it as an activation, so it moves from there."""
        self._activation_bytes = max(0, self._activation_bytes - nbytes)
        self.allocate(part, nbytes)

    def footprint(self, traffic: float, offload_traffic: float) -> Footprint:
        return Footprint(
            **{part: self._largest[part] for part in get_args(Part)},
            peak=self._peak,
            traffic=round(traffic),
            offload_traffic=round(offload_traffic),
        )

    def _change(self, part: Part, nbytes: int, on_host: bool) -> Part:
        """Returns the part under which the bytes are counted. On a CPU, the host's memory is the device's."""
        if on_host and not self._on_cpu:
            part = "host"
        self._current[part] += nbytes
        if part not in ("host", "disk"):
            self._device_bytes += nbytes
        return part
