"""Keeping the ranks' copies of whole weights equal, wherever the user's code writes to them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fulmen.strategies.comm.messages import Flag
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.replicas import notices
from fulmen.strategies.engine.replicas.merge import Report, describe, overwrite, unite, writers_of
from fulmen.strategies.engine.replicas.repeats import RepeatedWrites
from fulmen.strategies.engine.replicas.writes import Section, Writer, WriteRecord
from fulmen.strategies.engine.run_state import RunState

_TAG = "merging weights"


class Replicas:
    """The loops say when the user's code and the optimizer run. This class is for one device, and does nothing."""

    # These never communicate.

    def begin_hook(self, is_rare: bool) -> None:
        """Before hooks that the user has written. Around rare ones, all values are compared."""

    def end_hook(self) -> None:
        """After those hooks."""

    def begin_step(self) -> None:
        """Before a training step, or before all steps of an evaluation pass."""

    def end_step(self) -> None:
        """After that step or pass."""

    def announce_writes(self) -> None:
        """Have the next exchange, whatever it is for, tell all ranks if this one has written."""

    def begin_update(self) -> None:
        """Before an optimizer's step."""

    def end_update(self) -> None:
        """After an optimizer's step."""

    def require_same_buffers(self) -> None:
        """Raise if the last merge has found buffers that only some ranks have."""

    def close(self) -> None:
        """The run has ended."""

    # Every rank must call these.

    @contextmanager
    def watching_bare_steps(self) -> Iterator[None]:
        """For optimizers that the user steps directly. The other parts add their hooks to them inside."""
        yield

    def merge(self) -> None:
        """Make all writes so far hold on all ranks. It costs an exchange."""

    def merge_announced(self) -> None:
        """`merge`, if an earlier exchange has told of a write."""

    def check(self) -> None:
        """After a merge: compare all parameters, and warn of those that differ."""


class MergedReplicas(Replicas):
    """The copies must be equal when this is built.

    | Written by | and the ranks' values are             | Then                                            |
    |------------|---------------------------------------|-------------------------------------------------|
    | a step     | in different elements                 | they are united                                 |
    | a step     | different in the same elements        | the lowest rank wins, with a warning            |
    | a hook     | drawn at random, or rank 0's alone    | the lowest rank wins                            |
    | a hook     | each rank's own, in an untrained one  | they stay, and `check` warns                    |
    | a hook     | different in any other way            | the lowest rank that wrote wins, with a warning |
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._group = run.mesh.world
        self._repeats = RepeatedWrites(run.device)
        self._record = WriteRecord(run, self._repeats)
        self._notices = notices.Notices(run.module)
        self._lone_buffers: set[str] = set()
        #: The user's code that is running, innermost last.
        self._sections = [Section("other", [], None)]
        self._is_updating = False
        self._is_bare_step = False
        #: The loop has asked for writes since the last update, so it probably runs the user's hooks for each batch.
        self._expects_hooks = False
        self._group.lower_flag(Flag.WRITTEN_WEIGHTS)
        self._record.restart(uses_flags=True)
        self._watch_renormalised_embeddings()

    def _watch_renormalised_embeddings(self) -> None:
        """They write only when they are used, which may be seldom."""
        layers = list(self._run.module.modules())
        embeddings = [layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        weights = {
            weight for layer in embeddings if layer.max_norm is not None for weight in layer.parameters(recurse=False)
        }
        renormalised = {name: weight for name, weight in self._record.watch.parameters.items() if weight in weights}
        self._record.rewritten_by_steps = list(renormalised)
        for name in renormalised:
            self._repeats.note_different(name)
        others = [layer for layer in layers if getattr(layer, "max_norm", None) is None]
        shared = {weight for layer in others for weight in layer.parameters(recurse=False)}
        self._notices.warn(notices.SHARED_MAX_NORM, (name for name in renormalised if renormalised[name] in shared))

    # Who is writing

    def begin_hook(self, is_rare: bool) -> None:
        self._collect()
        self._begin("rare hook" if is_rare else "batch hook")
        self._record.watch.use_flags()

    def end_hook(self) -> None:
        self._end()

    def begin_step(self) -> None:
        record = self._record
        if self._is_updating:  # The optimizer calls a closure, and has moved the weights for it.
            record.restart(uses_flags=True)
        elif self._run.manual or not self._run.optimizers:  # Otherwise the loop has just merged what hooks wrote.
            self._collect()
        self._begin("step")
        for write in record.pending.values():
            write.is_used |= all(writer != "step" for writer, _ in write.ways)

    def end_step(self) -> None:
        self._end()

    def _begin(self, writer: Writer) -> None:
        remembered = self._record.likely_written(writer)
        self._record.remember(remembered, with_snapshots=writer == "step")
        self._sections.append(Section(writer, remembered, rng.host_fingerprint() if writer == "rare hook" else None))

    def _end(self) -> None:
        self._collect()
        self._sections.pop()
        self._announce()

    def _collect(self) -> None:
        self._record.collect(self._sections[-1])

    def announce_writes(self) -> None:
        self._expects_hooks = True
        self._collect()
        self._announce()

    def _announce(self) -> None:
        if self._record.pending:
            self._group.raise_flag(Flag.WRITTEN_WEIGHTS)

    def begin_update(self) -> None:
        self._is_updating = True
        self._repeats.add_to_sums()

    def end_update(self) -> None:
        record, run = self._record, self._run
        self._is_updating = False
        record.updates += 1
        # Without the flags, a step's first write through `.data` is left to `check`. An owner would hide it from that.
        is_expected = self._expects_hooks or run.manual or bool(record.likely_written("step"))
        record.restart(uses_flags=is_expected or run.layout.is_sharded)
        self._expects_hooks = False
        self._remember_for_rest_of_step()

    def _remember_for_rest_of_step(self) -> None:
        """Under manual optimization, updates and merges come in the middle of a step."""
        if self._sections[-1].writer == "step":
            self._record.remember(self._record.likely_written("step"), with_snapshots=True)

    @contextmanager
    def watching_bare_steps(self) -> Iterator[None]:
        optimizers = self._run.optimizers if self._run.manual else []
        for optimizer in optimizers:
            self._run.hook_optimizer_step(optimizer, before=self._begin_bare_step)
        yield
        for optimizer in optimizers:
            self._run.hook_optimizer_step(optimizer, before=lambda: None, after=self._end_bare_step)

    def _begin_bare_step(self) -> None:
        if not self._is_updating:
            self._is_bare_step = True
            self.announce_writes()
            self.merge_announced()
            self.begin_update()

    def _end_bare_step(self) -> None:
        if self._is_bare_step:
            self._is_bare_step = False
            self.end_update()

    def close(self) -> None:
        self._record.watch.close()
        self._record.restart(uses_flags=False)

    # Merging

    def merge_announced(self) -> None:
        if self._group.has_seen(Flag.WRITTEN_WEIGHTS):
            self.merge()

    def merge(self) -> None:
        record = self._record
        self._collect()
        record.watch.use_flags()
        self._expects_hooks = True
        used = any(write.is_used for write in record.pending.values())
        ways = {name: write.ways for name, write in record.pending.items()}
        messages = self._group.gather_if_any((ways, record.has_drawn, used) if ways else None, _TAG)
        self._group.lower_flag(Flag.WRITTEN_WEIGHTS)
        if not messages:
            return
        ways_by_rank, drawn, used_by_rank = zip(*(message or ({}, False, False) for message in messages), strict=True)
        names = list(dict.fromkeys(name for ways in ways_by_rank for name in ways))
        by_rank = self._group.gather([record.report(name) for name in names], _TAG)
        different = self._find_different(dict(zip(names, zip(*by_rank, strict=True), strict=True)), any(drawn))
        if different:
            self._make_equal(different, drawn, any(used_by_rank))
        kinds = ((name, way) for ways in ways_by_rank for name in ways for way in ways[name] if way[0] != "rare hook")
        self._start_summing(self._repeats.note_equal(kinds, record.updates))
        record.clear(names)
        self._remember_for_rest_of_step()

    def _find_different(
        self, reports_by_name: dict[str, tuple[Report | None, ...]], is_drawn: bool
    ) -> dict[str, list[Report]]:
        """The tensors whose copies were equal, and are not any more."""
        buffer_names = self._record.watch.buffer_names
        different, lone, drifted = {}, [], []
        for name, of_all_ranks in reports_by_name.items():
            reports = [report for report in of_all_ranks if report is not None]
            self._lone_buffers.discard(name)
            if len(reports) == self._group.size and len({report[:3] for report in reports}) == 1:
                continue
            self._repeats.note_different(name)
            were_apart = len({report.checksum_before for report in reports} - {None}) > 1
            is_buffer = name in buffer_names  # Steps leave those apart until the next `sync_buffers`.
            if len(reports) < self._group.size:
                lone += [name] if reports else []
            elif len({report[:2] for report in reports}) > 1 or (were_apart and not (is_buffer and is_drawn)):
                drifted += [] if is_buffer else [name]
            else:
                different[name] = reports
        if lone:
            self._lone_buffers.update(*self._group.gather(buffer_names.intersection(lone), _TAG))
        self._notices.warn(notices.NOT_ON_ALL_RANKS, lone)
        self._notices.warn(notices.DRIFTED, drifted)
        return different

    def _make_equal(self, different: dict[str, list[Report]], drawn: tuple[bool, ...], is_late: bool) -> None:
        """`drawn` says which ranks have drawn random numbers, and `is_late` that a step has used the writes."""
        record, group = self._record, self._group
        writers = {name: writers_of(reports) for name, reports in different.items()}
        by_step = {name for name, reports in different.items() if any(report.by_step for report in reports)}
        if not by_step and not any(drawn) and self._are_rank_local(writers):
            return
        # Under ZeRO, each owner may write to its own weights, since only it has their gradients and state.
        has_first_rank_written = any(0 in ranks for ranks in writers.values())
        inexact: dict[str, list[str]] = defaultdict(list)
        for name, reports in different.items():
            tensor, ranks = record.watch.tensors[name], writers[name]
            if name in by_step and all(report.has_snapshot for report in reports):
                is_inexact = unite(tensor, record.snapshots[tensor], group)
            else:
                must_agree = name in by_step or (group.rank in ranks and not drawn[0])
                is_inexact = overwrite(tensor, ranks[0], must_agree, group)
            if name in record.watch.buffer_names:
                continue
            if name in by_step:
                inexact[notices.STEP_CONFLICT] += [name] if is_inexact else []
            elif is_inexact or not (has_first_rank_written or drawn[0]):
                inexact[notices.HOOK_CONFLICT].append(name)
            elif is_late and (drawn[0] or len(ranks) < group.size):
                inexact[notices.MERGED_LATE].append(name)
        for of_rank in group.gather(dict(inexact), _TAG):
            for message, names in of_rank.items():
                self._notices.warn(message, names)

    def _are_rank_local(self, writers: dict[str, list[int]]) -> bool:
        """Whether the ranks have written values of their own, and only to tensors that are not trained."""
        tensors, trained = self._record.watch.tensors, set(self._run.optimized_parameters())
        are_local = all(
            ranks != [0] and not tensors[name].requires_grad and tensors[name] not in trained
            for name, ranks in writers.items()
        )
        return not self._group.any(not are_local, _TAG)

    def _start_summing(self, names: list[str]) -> None:
        parameters, layout = self._record.watch.parameters, self._run.layout
        owned = [name for name in names if name in parameters and layout.owner(parameters[name]) is not None]
        self._repeats.start_summing({name: parameters[name] for name in owned})

    def require_same_buffers(self) -> None:
        if self._lone_buffers:
            raise ConfigurationError(self._notices.fill(notices.NOT_ON_ALL_RANKS, sorted(self._lone_buffers)))

    # The check

    def check(self) -> None:
        if self._group.size == 1:
            return
        record, sums = self._record, self._repeats.sums()
        parameters = record.watch.parameters
        descriptions = {name: (*describe(parameter), sums.get(name)) for name, parameter in parameters.items()}
        record.checksums.update({parameters[name]: description[2] for name, description in descriptions.items()})
        # A string's hash differs between processes.
        summary = hash(tuple((shape, checksum, total or 0) for shape, _, checksum, total in descriptions.values()))
        if len(set(self._group.gather(summary, "comparing weights"))) == 1:
            return
        by_rank = self._group.gather(descriptions, "comparing weights")
        on_all_ranks = [name for name in by_rank[0] if all(name in of_rank for of_rank in by_rank)]
        drifted = [name for name in on_all_ranks if len({of_rank[name] for of_rank in by_rank}) > 1]
        self._notices.warn(notices.DRIFTED, drifted)
