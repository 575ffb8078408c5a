"""One run's snapshots of some power-function averages: when they are due, and what goes into them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fulmen.callbacks.averages.average import WeightAverage
from fulmen.callbacks.averages.posthoc.runs import Entry, Run, index_file, run_names
from fulmen.callbacks.averages.posthoc.writer import OBJECTS, Piece, SnapshotWriter, as_piece, is_plain, pieces_of
from fulmen.callbacks.averages.selection import TensorSelection, select
from fulmen.checkpoints import storage
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info
from fulmen.strategies.common.names import plain_name, rename_keys

_TAG = "a snapshot of PostHocEMA"


def absolute_path(dirpath: Any) -> str:
    """The script may change directory later."""
    if not isinstance(dirpath, str | os.PathLike) or not os.fspath(dirpath):
        raise ConfigurationError(f"dirpath={dirpath!r} is not valid. Give a folder for the snapshots.")
    return storage.resolve(dirpath).path


class Recorder:
    """Every rank makes one, and calls `take` and `finish` together with the others."""

    def __init__(self, dirpath: str, profiles: dict[float, WeightAverage], parent: str | None) -> None:
        """`parent` is the run that has brought the averages to where they are."""
        self._profiles = profiles
        self._average = next(iter(profiles.values()))
        self._strategy, self._steps = self._average.strategy, self._average.steps
        self._world = self._strategy.mesh.world
        self._has_checked = False
        self._writer = SnapshotWriter(storage.resolve(dirpath))
        #: The parameters that have had an optimizer step, if only some of them are averaged.
        self.stepped: set[Tensor] = set()
        run = self._begin(parent) if self._world.rank == 0 else None
        self.run: Run = self._world.broadcast(run, 0, _TAG)
        self._last_steps = {entry.network: entry.step for entry in self.run.entries}
        self.finish()  # A folder that cannot be written shows before the first step.

    def _begin(self, parent: str | None) -> Run:
        folder, steps = self._writer.folder, self._average.steps
        run = Run.new(folder)
        if not any(steps.values()):
            if earlier := run_names(folder):
                rank_zero_info(
                    f"{folder} holds the snapshots of an earlier run. They stay, but count no more for what this run "
                    f"trains. To read them, give reconstruct_ema the path {index_file(folder, earlier[0])}."
                )
        elif parent is not None and index_file(folder, parent).exists():
            name, run = run.name, Run.read(folder, parent)
            run.name, run.entries = name, run.until(folder, steps)
        else:
            rank_zero_warn(
                f"{folder} lacks the snapshots from before this resume, so other widths will fit less well. To keep "
                "them, resume with the earlier dirpath or a copy of it."
            )
        return run

    @property
    def is_current(self) -> bool:
        """Not once the averages have begun anew, or have gone to another Trainer or Fabric."""
        return self._average.steps is self._steps and self._average.strategy is self._strategy

    def has_work(self, every_n_steps: int) -> bool:
        return not self._has_checked or self._writer.error is not None or bool(self._due(every_n_steps))

    def work(self, every_n_steps: int) -> None:
        """Raise a failed write, and begin the snapshots that are due."""
        self._raise_failure()
        if not self._has_checked and any(self._steps.values()):  # What no snapshot can hold shows after one step.
            self._has_checked = True
            with self._contents() as contents:
                as_piece(contents.objects)
        self.take(self._due(every_n_steps))

    def _due(self, every_n_steps: int) -> list[str]:
        """The sub-networks that have reached a multiple of `every_n_steps` since their last snapshot."""
        steps = self._steps.items()
        return [name for name, step in steps if step // every_n_steps > self._last_steps.get(name, 0) // every_n_steps]

    def wait(self) -> None:
        """Until this rank's writes have ended. It neither raises nor communicates."""
        self._writer.wait()

    def _raise_failure(self) -> None:
        if self._writer.error is not None:
            raise self._writer.error

    def _agree(self) -> None:
        """Afterwards all snapshots so far are whole, or all ranks have raised."""
        self.wait()
        failures = self._world.gather(self._writer.error and str(self._writer.error), _TAG)
        self._raise_failure()
        if failure := next(filter(None, failures), None):
            raise OSError(failure)
        self.run.confirm()

    def finish(self) -> None:
        """Afterwards any rank can read all that has been taken."""
        self._agree()
        self._write_index()
        self._agree()

    def _write_index(self) -> None:
        names = {plain_name(name) for name, weight in self._module.named_parameters() if weight in self.stepped}
        self.run.trained = sorted(names.union(self.run.trained))
        if self._world.rank == 0:
            self._writer.write_index(self.run)

    @property
    def _module(self) -> nn.Module:
        assert self._average.module is not None, "Bind the averages to a module first."
        return self._average.module

    @contextmanager
    def _contents(self) -> Iterator[_Contents]:
        self._strategy.sync_weights()
        with self._average.live_weights():
            yield _Contents(self._module, self._profiles, self._world.rank)

    def take(self, networks: list[str], is_closing: bool = False) -> None:
        """Begin a snapshot of those of these sub-networks that have moved, and of the weights that they share."""
        steps = dict(self._steps)
        named = select(self._module, self._average.modules)
        owners = {name: [] if name in named else [a for a in named if f"+{a}+" in f"+{name}+"] for name in steps}
        wanted = [name for name in steps if not {name, *owners[name]}.isdisjoint(networks)]
        if not (moved := [name for name in wanted if steps[name] > self._last_steps.get(name, 0)]):
            return
        self._agree()
        with self._contents() as contents:
            self.run.shapes, self.run.members = contents.shapes, contents.members
            elsewhere = list(self._last_steps)
            for network in moved:
                changing, lasting = contents.pieces(network, elsewhere)
                writers = self._world.gather(bool(changing or any(lasting)), _TAG)
                ranks = [rank for rank, writes in enumerate(writers) if writes]
                entry = Entry(
                    self.run.path_for(network, steps[network]), network, steps, owners[network], ranks, is_closing
                )
                if self._world.rank in ranks:
                    self._writer.write(entry, self._world.rank, changing, lasting, contents.facts)
                self.run.entries.append(entry)
                self._last_steps[network] = entry.step
        self._write_index()


class _Contents:
    """This rank's part of the module's state at one moment, divided among the snapshots. Making it may communicate."""

    def __init__(self, module: nn.Module, profiles: dict[float, WeightAverage], rank: int) -> None:
        self._rank = rank
        self._states = {sigma_rel: average.state_dict() for sigma_rel, average in profiles.items()}
        average = next(iter(profiles.values()))
        self._averages_buffers = average.average_buffers
        # Under Fabric, the strategy's module is a list of models.
        path = next(plain_name(name) for name, layer in average.strategy.module.named_modules() if layer is module)
        prefix = f"{path}." if path else ""
        live = rename_keys(
            average.strategy.module_state(),
            lambda key: key[len(prefix) :] if f"{key}.".startswith(prefix) else None,
        )
        metadata = dict(getattr(live, "_metadata", {}))
        live = {key: value for key, value in live.items() if not is_lazy(value)}  # It has no values yet.
        selection = TensorSelection(module, average.modules)
        self._tensors = {key: value for key, value in live.items() if is_plain(value)}
        self.objects = {key: value for key, value in live.items() if key not in self._tensors} | {OBJECTS: metadata}
        self._frozen = {plain_name(name) for name, weight in module.named_parameters() if not weight.requires_grad}
        self.shapes = {key: list(value.shape) for key, value in self._tensors.items()}
        self.members = {
            network: [
                key
                for key in dict.fromkeys([*weights, *(p.name for p in selection.buffers[network])])
                if key in self.shapes
            ]
            for network, weights in selection.parameters.items()
        }
        if missing := [name for name in average.parts if name not in self._tensors]:
            raise ConfigurationError(
                f"The module's state_dict has no ordinary tensor under the name of the averaged weight {missing[0]!r}. "
                "Leave its keys as the module has them, or name in `modules` only the sub-networks that it keeps."
            )
        self._aliases = {alias: first for alias, first in selection.aliases.items() if first in self.shapes}
        self.facts = {"sigma_rels": list(profiles), "keys": list(live), "aliases": self._aliases} if rank == 0 else {}

    def pieces(self, network: str, elsewhere: list[str]) -> tuple[list[Piece], list[list[Piece]]]:
        """The averages, and in groups all else that the state dict needs. `elsewhere` have snapshots of their own."""
        members = self.members[network]
        changing: list[Piece] = []
        for sigma_rel, state in self._states.items():
            buffers = {key: value for key, value in state["buffers"].items() if value.is_floating_point()}
            averages = state["parameters"] | (buffers if self._averages_buffers else {})
            changing += pieces_of({key: averages[key] for key in members if key in averages}, sigma_rel, self._rank)
        # As with EMA, a buffer has the value that it had at its sub-network's last step.
        copied = {key: state["buffers"][key] for key in members if key in state["buffers"] and key not in averages}
        changing += pieces_of(copied, None, self._rank)

        stored = {*averages.keys() & members, *copied, *self._aliases}
        stored.update(*(self.members.get(other, ()) for other in elsewhere if other != network))
        network_of = {key: name for name, keys in self.members.items() for key in keys}
        groups: dict[Any, dict[str, Any]] = defaultdict(dict)
        for key, value in self._tensors.items():
            if key not in stored:
                groups[key in self._frozen, network_of.get(key)][key] = value
        if self._rank == 0:
            changing.append(as_piece(self.objects))
        return changing, [pieces_of(group, None, self._rank) for group in groups.values()]
