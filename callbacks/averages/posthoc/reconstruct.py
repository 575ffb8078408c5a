"""Choosing the snapshots that count, and adding them up to an average of any width."""

from __future__ import annotations

import math
import os
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache, partial
from numbers import Integral
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from fulmen.callbacks.averages.posthoc.profiles import Profile, coefficients, misfit, require_width
from fulmen.callbacks.averages.posthoc.reader import Snapshot, TensorInParts
from fulmen.callbacks.averages.posthoc.runs import Entry, Run, index_file, is_index, run_names
from fulmen.callbacks.averages.posthoc.writer import OBJECTS, finish_writing
from fulmen.checkpoints import storage
from fulmen.checkpoints.lazy import Region, StoredTensor
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info, suggest

Widths = float | Mapping[str, float]
Steps = int | Mapping[str, int] | None

#: Beyond this `misfit`, there is a warning.
_POOR_FIT = 0.05
#: Sums are taken in float64, over about this many elements at a time.
_BLOCK_ELEMENTS = 2**18


def reconstruct_ema(dirpath: str | os.PathLike[str], sigma_rel: Widths, step: Steps = None) -> dict[str, Any]:
    """The module's state dict, with the average of the width `sigma_rel` from a PostHocEMA's snapshots.

    `step` counts a sub-network's own steps, and is by default the newest that is stored. It and `sigma_rel` may be
    dicts by sub-network. `dirpath` may also be one run's index file in the folder.
    """
    return Reconstruction(dirpath, step).state_dict(sigma_rel)


class Reconstruction:
    """For each sub-network, the snapshots that lead up to one step. `until` leaves out those beyond a checkpoint."""

    def __init__(self, dirpath: str | os.PathLike[str], step: Steps, until: Mapping[str, int] | None = None) -> None:
        place = storage.resolve(dirpath)
        self.folder = place.parent if is_index(place) else place
        finish_writing(self.folder)
        names = [place.name.removesuffix(".json")] if is_index(place) else run_names(place)
        stored, self._members = _newest_by_network(self.folder, names, until)
        if not stored:
            raise ConfigurationError(
                f"{place} {'holds no snapshots' if place.exists() else 'does not exist'}. Give the dirpath of a "
                "PostHocEMA that has trained for every_n_steps, or to the end of a fit."
            )
        #: With those that have not been trained yet.
        self._networks = {network for entries in stored.values() for network in entries[-1].steps}
        #: The last of each list is at the chosen step. The newest run's sub-networks come first.
        self._entries = {
            network: [*(entry for entry in stored[network] if entry.step < last.step and not entry.is_closing), last]
            for network, last in self._choose_targets(stored, step).items()
        }
        for network, count in next(iter(stored.values()))[-1].steps.items():
            if count and network not in stored:
                rank_zero_warn(
                    f"{network!r} has taken {count} step(s) but has no snapshot in {self.folder}, so it gets its live "
                    "weights and no average. Resume the fit, or lower every_n_steps."
                )
        self._snapshots: dict[str, list[Snapshot]] = {}
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the files again."""
        return {**vars(self), "_snapshots": {}}

    @property
    def steps(self) -> dict[str, int]:
        return {network: entries[-1].step for network, entries in self._entries.items()}

    def _open(self) -> None:
        files: dict[str, dict[str, Tensor]] = {}
        for network, entries in self._entries.items():
            if network not in self._snapshots:
                self._snapshots[network] = [Snapshot(self.folder, entry, files) for entry in entries]

    def _choose_targets(self, stored: dict[str, list[Entry]], step: Steps) -> dict[str, Entry]:
        wanted = self._by_network("step", step) if isinstance(step, Mapping) else {}
        targets: dict[str, Entry] = {}
        for network, entries in sorted(stored.items(), key=lambda pair: bool(pair[1][-1].owners)):
            owners = [owner for owner in entries[-1].owners if owner in targets]
            if owners and network not in wanted:  # Shared weights follow the last of their owners.
                reached = (e for e in entries if all(e.steps[owner] >= targets[owner].step for owner in owners))
                targets[network] = next(reached, entries[-1])
            else:
                targets[network] = self._entry_at(entries, wanted.get(network) if isinstance(step, Mapping) else step)
        return {network: targets[network] for network in stored}

    def _entry_at(self, entries: list[Entry], step: Any) -> Entry:
        if step is None:
            return entries[-1]
        by_step = {entry.step: entry for entry in entries}
        if isinstance(step, Integral) and not isinstance(step, bool) and step in by_step:
            return by_step[int(step)]
        steps = list(map(str, by_step))
        listed = ", ".join(steps if len(steps) <= 12 else [*steps[:4], "...", *steps[-4:]])
        message = f"{self.folder} has no snapshot at step={step!r}. Give one of the stored steps: {listed}."
        if network := entries[-1].network:
            message += f" Those are the steps that {network!r} itself has taken. A dict gives each sub-network its own."
        raise ConfigurationError(message)

    def _by_network(self, setting: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
        for network in values:
            if network not in self._networks:
                hint = suggest(network, self._networks)
                raise ConfigurationError(f"{setting} names {network!r}, which is not averaged in {self.folder}. {hint}")
        return values

    def _width_of(self, network: str, sigma_rel: Widths) -> float:
        if not isinstance(sigma_rel, Mapping):
            return require_width(sigma_rel)
        for name in (network, *self._entries[network][-1].owners):
            if name in self._by_network("sigma_rel", sigma_rel):
                return require_width(sigma_rel[name], f"sigma_rel[{name!r}]")
        raise ConfigurationError(f"sigma_rel={sigma_rel!r} has no width for the sub-network {network!r}. Add one.")

    def state_dict(self, sigma_rel: Widths) -> dict[str, Any]:
        weights = self.lazy_state_dict(sigma_rel)
        values: dict[int, Tensor] = {}  # Tied weights are read once, and stay tied.
        for key, lazy in list(weights.items()):
            if isinstance(lazy, StoredTensor):
                if id(lazy) not in values:
                    values[id(lazy)] = lazy.read()
                weights[key] = values[id(lazy)]
        return weights

    def lazy_state_dict(self, sigma_rel: Widths) -> dict[str, Any]:
        """Its tensors are added up when they are used, and only the part that is indexed."""
        self._open()
        lasts = [snapshots[-1] for snapshots in self._snapshots.values()]
        found: dict[str, Any] = {}
        for network, snapshots in self._snapshots.items():
            found |= self._tensors_of(network, snapshots, self._width_of(network, sigma_rel))
        for last in lasts:  # What no sub-network has comes from the newest snapshot that holds it.
            for key, value in last.objects().items():
                found.setdefault(key, value)
            for (key, width), tensor in last.tensors.items():
                if width is None and key not in found:
                    found[key] = _lazy_sum([(1.0, tensor)])
        aliases = {alias: first for last in lasts for alias, first in last.aliases.items() if first in found}
        if missing := [key for key in lasts[0].keys if aliases.get(key, key) not in found]:
            raise ConfigurationError(
                f"No snapshot in {self.folder} holds {missing[0]!r}: those of its sub-network are gone. Restore them."
            )
        weights: Any = OrderedDict((key, found[aliases.get(key, key)]) for key in lasts[0].keys)
        weights._metadata = found[OBJECTS]
        return weights

    def _tensors_of(self, network: str, snapshots: list[Snapshot], sigma_rel: float) -> dict[str, Tensor]:
        last = snapshots[-1]
        target = Profile(last.entry.step, sigma_rel)
        stored = {Profile(s.entry.step, width): s for s in snapshots for width in s.sigma_rels}
        solve = cache(partial(coefficients, target=target))
        error = misfit(list(stored), solve(tuple(stored)), target)
        if error > _POOR_FIT:
            rank_zero_warn(
                f"The {len(snapshots)} snapshot(s){f' of {network!r}' if network else ''} in {self.folder} fit "
                f"sigma_rel={sigma_rel:g} at step {target.step} badly: expect an error of {error:.0%} of that "
                f"average's distance from the live weights. Stay nearer to {last.sigma_rels}, or lower every_n_steps."
            )
        tensors = {}
        for key in self._members[network]:
            if (key, last.sigma_rels[0]) in last.tensors:
                terms = _terms(key, stored, last.tensors[key, last.sigma_rels[0]].shape)
                tensors[key] = _lazy_sum(list(zip(solve(tuple(terms)), terms.values(), strict=True)))
            elif (key, None) in last.tensors:
                tensors[key] = _lazy_sum([(1.0, last.tensors[key, None])])
        return tensors


def _newest_by_network(
    folder: storage.StoragePath, names: list[str], until: Mapping[str, int] | None
) -> tuple[dict[str, list[Entry]], dict[str, list[str]]]:
    """Each sub-network's snapshots, and its keys. Older runs add the sub-networks that no newer one has trained."""
    stored: dict[str, list[Entry]] = {}
    members: dict[str, list[str]] = {}
    origins: set[str] = set()
    trained: set[str] = set()
    newest: Run | None = None
    for name in names:
        run = Run.read(folder, name)
        if run.origin in origins:  # The run that has resumed it lists what still counts.
            continue
        origins.add(run.origin)
        if not (entries := run.until(folder, until)):
            continue
        if newest is None and name != names[0]:
            rank_zero_warn(f"The newest run in {folder} has no snapshot yet, so those of {name} are used.")
        newest = newest or run
        for network in dict.fromkeys(entry.network for entry in reversed(entries)):
            keys = run.members[network]
            if run is not newest:
                if any(key in trained or newest.shapes.get(key) != run.shapes[key] for key in keys):
                    continue
                rank_zero_info(f"The average of {network!r} is that of an earlier run, {index_file(folder, name)}.")
            stored[network] = [entry for entry in entries if entry.network == network]
            members[network] = keys
            last = max(
                (entry.step for entry in run.entries if entry.network == network and entry.is_confirmed), default=0
            )
            if until is None and last > stored[network][-1].step:
                rank_zero_warn(f"The snapshot of step {last} is gone from {folder}, so an earlier one is the newest.")
        trained.update(run.trained, *members.values())
    return stored, members


def _terms(key: str, stored: dict[Profile, Snapshot], shape: tuple[int, ...]) -> dict[Profile, TensorInParts]:
    """While a weight was frozen, each of its averages was the weight itself. A new layer is in no earlier snapshot."""
    terms = {}
    for profile, snapshot in stored.items():
        tensor = snapshot.tensors.get((key, profile.sigma_rel)) or snapshot.tensors.get((key, None))
        if tensor is not None and tensor.shape == shape:
            terms[profile] = tensor
    return terms


def _lazy_sum(terms: list[tuple[float, TensorInParts]]) -> Tensor:
    _, last = terms[-1]
    read = partial(_sum, [(factor, tensor) for factor, tensor in terms if factor], last.dtype)
    return StoredTensor.of(torch.Size(last.shape), last.dtype, read, []) if last.shape else read(())


def _sum(terms: list[tuple[float, TensorInParts]], dtype: torch.dtype, region: Region) -> Tensor:
    if len(terms) == 1:
        return terms[0][1].read(region).to(dtype)
    result = torch.empty([indices.stop - indices.start for indices in region], dtype=dtype, device="cpu")
    rows = torch.atleast_1d(result)
    rows_per_block = max(1, _BLOCK_ELEMENTS // max(1, math.prod(rows.shape[1:])))
    for start in range(0, len(rows), rows_per_block):
        block = rows[start : start + rows_per_block]
        where = (slice(region[0].start + start, region[0].start + start + len(block)), *region[1:]) if region else ()
        total = torch.zeros_like(block, dtype=torch.promote_types(dtype, torch.float64))
        for factor, tensor in terms:
            total.add_(tensor.read(where), alpha=factor)
        block.copy_(total)
    return result
