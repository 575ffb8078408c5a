"""One rank's record of the writes that the other ranks have not seen: by whom, and what the tensors were before."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from fulmen.strategies.common import rng
from fulmen.strategies.common.checksum import checksum
from fulmen.strategies.engine.replicas.merge import Report, Snapshot, describe
from fulmen.strategies.engine.replicas.repeats import RepeatedWrites
from fulmen.strategies.engine.replicas.watch import WriteWatch
from fulmen.strategies.engine.run_state import RunState

#: "other" is code around which nobody calls: a loop under Fabric, or a method such as `configure_optimizers`.
Writer = Literal["step", "batch hook", "rare hook", "other"]
#: For so many updates, from the start and from each write to it, a parameter's checksum is taken before it is written.
_UPDATES_WATCHED = 2


class Section(NamedTuple):
    """A stretch of the user's code."""

    writer: Writer
    #: The tensors whose checksums were taken before it.
    remembered: list[str]
    #: Python's and NumPy's generators before a rare hook. They are too slow to read for every batch.
    host_random_state: object


@dataclass
class Write:
    checksum_before: int | None
    #: Who may have written, each with whether that is certain.
    ways: set[tuple[Writer, bool]] = field(default_factory=set)
    #: No step has written it, but one has computed with it.
    is_used: bool = False


class WriteRecord:
    """Nothing here communicates. A checksum waits for the device, so one is taken only where a write is likely."""

    def __init__(self, run: RunState, repeats: RepeatedWrites) -> None:
        self._run = run
        self._repeats = repeats
        self.watch = WriteWatch(run.module, run.layout)
        self.pending: dict[str, Write] = {}
        #: Code other than a step has drawn random numbers while it made one of these writes.
        self.has_drawn = False
        self.updates = 0
        #: The parameters that every step is expected to write.
        self.rewritten_by_steps: list[str] = []
        #: The values that the tensors had when they were last known to be unwritten.
        self.checksums: dict[Tensor, int] = {}
        self.snapshots: dict[Tensor, Snapshot] = {}
        #: For each writer, the update in which it last wrote to a parameter.
        self._last_writes: dict[Writer, dict[str, int]] = {"step": {}, "batch hook": {}, "rare hook": {}, "other": {}}
        #: Of torch's generators, at the last scan. It is not taken while no hooks are expected.
        self._random_state: bytes | None = None

    @property
    def is_early(self) -> bool:
        return self.updates < _UPDATES_WATCHED

    def likely_written(self, writer: Writer) -> list[str]:
        if writer == "rare hook":
            return list(self.watch.tensors)
        if self.is_early:
            return list(self.watch.parameters)
        last_writes = self._last_writes[writer]
        for name in [name for name, update in last_writes.items() if self.updates - update > _UPDATES_WATCHED]:
            del last_writes[name]
        names = [*last_writes, *(self.rewritten_by_steps if writer == "step" else ())]
        return [name for name in names if name in self.watch.tensors]

    def remember(self, names: Iterable[str], with_snapshots: bool) -> None:
        """Note the present values, before code that may write to them."""
        for name in names:
            tensor = self.watch.tensors[name]
            if name in self.pending:
                continue
            if tensor not in self.checksums or name in self.watch.buffer_names:  # Steps write to buffers unseen.
                self.checksums[tensor] = checksum(tensor)
            if with_snapshots and tensor not in self.snapshots and tensor.numel():
                self.snapshots[tensor] = Snapshot(tensor)
                if name in self._last_writes["step"] or name in self.rewritten_by_steps:
                    self.snapshots[tensor].watch_gradient(tensor)

    def collect(self, section: Section) -> None:
        """Put down to `section` what has changed since the last call."""
        writer, watch = section.writer, self.watch
        has_drawn = self._has_drawn_during(section)
        written = watch.scan_values()
        self._run.may_have_new_nodes |= not written.keys() <= watch.buffer_names
        for name in section.remembered:
            tensor = watch.tensors.get(name)
            is_in_doubt = name not in written and (writer == "rare hook" or name not in watch.flagged)
            if is_in_doubt and tensor in self.checksums and checksum(tensor) != self.checksums[tensor]:
                written[name] = True
        if has_drawn:
            written = dict.fromkeys(watch.without_flag, False) | written
        # A step seldom assigns a parameter, and looking for that costs as much as the rest.
        replaced = self.watch.scan_objects() if writer != "step" or self.is_early else {}
        for name, is_certain in (written | dict.fromkeys(replaced, True)).items():
            if name in self.watch.buffer_names and not self._counts_for_buffer(writer, replaced.get(name)):
                self.checksums.pop(self.watch.tensors.get(name), None)  # type: ignore[arg-type]
            elif self._add(name, writer, is_certain, has_drawn or name in replaced):
                self.has_drawn |= has_drawn

    def _has_drawn_during(self, section: Section) -> bool:
        before = self._random_state
        if section.writer == "step":  # What it draws does not count: most of that is dropout.
            self._note_random_state()
            return False
        self._random_state = rng.torch_fingerprint(self._run.device)
        if section.host_random_state is not None and section.host_random_state != rng.host_fingerprint():
            return True
        return before not in (None, self._random_state)

    def _note_random_state(self) -> None:
        self._random_state = rng.torch_fingerprint(self._run.device) if self.watch.flagged else None

    def _counts_for_buffer(self, writer: Writer, existed: bool | None) -> bool:
        """`existed` is None unless the object is another. What steps write is left to `Strategy.sync_buffers`."""
        if writer == "step":
            return False
        return self._run.broadcasts_buffers or existed is False or (existed is True and writer != "other")

    def _add(self, name: str, writer: Writer, is_certain: bool, is_unusual: bool) -> bool:
        """False if the write needs no merging."""
        tensor, way = self.watch.tensors.get(name), (writer, is_certain)
        before = None if tensor is None else self.checksums.get(tensor)
        if writer == "step" and tensor in self.snapshots:
            self.snapshots[tensor].watch_gradient(tensor)
        if tensor is not None and name not in self.pending and not is_unusual:
            if (name, way) in self._repeats.trusted:
                self.forget([tensor])
                return False
            self._last_writes[writer][name] = self.updates
            # On an accelerator the ranks must hear of it, to agree that it needs no more checksums.
            if not self._repeats.is_enabled and before is not None and checksum(tensor) == before:
                return False
        self.pending.setdefault(name, Write(before)).ways.add(way)
        return True

    def report(self, name: str) -> Report | None:
        """None if this rank has no such tensor."""
        tensor, write = self.watch.tensors.get(name), self.pending.get(name)
        if tensor is None:
            return None
        description = describe(tensor)
        has_snapshot = tensor in self.snapshots and self.snapshots[tensor].fits(tensor)
        if write is None:
            is_unwritten = name in self.watch.flagged and all(name != other for other, _ in self._repeats.trusted)
            before = self.checksums.get(tensor, description[2] if is_unwritten else None)
            return Report(*description, before, 0, False, has_snapshot)
        evidence = 1 + any(is_certain for _, is_certain in write.ways)
        by_step = any(writer == "step" for writer, _ in write.ways)
        return Report(*description, write.checksum_before, evidence, by_step, has_snapshot)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """What was remembered of these tensors is out of date."""
        for tensor in tensors:
            self.checksums.pop(tensor, None)
            if (snapshot := self.snapshots.pop(tensor, None)) is not None:
                snapshot.close()

    def clear(self, merged: Iterable[str]) -> None:
        """After a merge. What that has written itself is no user's write."""
        self.pending = {}
        self.has_drawn = False
        self.forget(self.watch.tensors[name] for name in merged if name in self.watch.tensors)
        self.watch.scan_values()

    def restart(self, uses_flags: bool) -> None:
        """After the optimizer has written."""
        self.forget([*self.checksums, *self.snapshots])
        if self.is_early:  # ZeRO has moved the weights into memory of its own.
            self.watch.without_flag.clear()
        self.watch.restart(uses_flags)
        self._note_random_state()
